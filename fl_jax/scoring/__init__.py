"""From a model and a split to transcripts, error rates and their intervals."""
