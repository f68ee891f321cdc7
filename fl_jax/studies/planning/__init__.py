"""From a population and a target ε to a cohort, noise and mechanism."""
