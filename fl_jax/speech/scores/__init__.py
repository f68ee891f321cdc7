"""Normalizers, error rates and their intervals."""
