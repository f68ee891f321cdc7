"""Where a run sends each round's figures."""
