"""What is stored: runs, exports and starting models. Opening them, and resuming a run."""
