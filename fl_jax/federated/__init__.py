"""The round and the cohorts that feed it, for any model and loss."""
