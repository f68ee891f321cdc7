"""Who the speakers are, and which names are one person."""
