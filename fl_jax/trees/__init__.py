"""Layer names, patterns, norms, and trained and frozen parts. It knows only pytrees."""
