# The number of clients in a round, from scratch.
extends: small/scratch
grid:
  cohort_size: [6, 12, 24, 48]
