"""A module per kind of corpus. Each has a `read` that lists its clips and decodes no audio."""
