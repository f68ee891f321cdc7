"""Typed settings, and reading them."""
