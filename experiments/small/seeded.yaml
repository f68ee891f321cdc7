# From small/seed, on the speakers who are not public.
extends: small/scratch
init_from: ???
rounds: 80
cohort_size: 48
partition: {public_share: 0.1}
server: {learning_rate: 0.015}
evaluation: {every: 40}
