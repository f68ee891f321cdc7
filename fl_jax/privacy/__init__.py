"""Clipping, noise and accounting, for any pytree."""
