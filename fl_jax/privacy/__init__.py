"""The privacy plan and its parts: sampling, clipping, noise and accounting, for any pytree."""
