"""Sampling, clipping, the noise and the private sum, and the accounting of their ε."""
