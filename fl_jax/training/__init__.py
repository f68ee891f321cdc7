"""A run from start to end, with its trackers. Its dry run, `bench` and `doctor` too."""
