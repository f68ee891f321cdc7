"""Checks the hardware at hand against a plain computation on the CPU."""
