"""Each section of the settings, turned into the part that it describes."""
