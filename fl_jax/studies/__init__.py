"""Sweeps over settings, planning a deployment, and the audit."""
