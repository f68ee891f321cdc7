"""Where a model comes from. A run, an export, a saved folder and a hub name all open alike."""
