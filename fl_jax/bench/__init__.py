"""Timed workloads, and estimates of what an experiment costs."""
