"""Checks on the real round: a lower bound on ε, and the contract of a mechanism."""
