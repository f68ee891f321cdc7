# The central baseline on Common Voice, in the language of `data`.
data: ???
mode: central
rounds: 500000
cohort_size: 8
model: {preset: baseline, dtype: bfloat16}
client: {batch_size: 240, unit: seconds}
server:
  optimizer: lars
  learning_rate: 0.5
  clip_norm: 1.0
  decay: step
  decay_start: 250000
  decay_period: 50000
  decay_factor: 0.5
evaluation: {every: 5000}
checkpoint: {every: 5000}
