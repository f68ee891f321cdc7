"""A round's data from Python: a `Cohort`, and how ragged clients become one."""
