"""Typed settings, reading them, and building a part from each section."""
