"""The smaller files of a run folder."""
