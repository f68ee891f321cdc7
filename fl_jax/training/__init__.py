"""Experiments: their settings, the training loop, evaluation and the run folder."""
