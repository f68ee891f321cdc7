"""Sweeps over settings, and planning a deployment."""
