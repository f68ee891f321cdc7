# Federated training from scratch on Common Voice English.
data: ???
rounds: 2000
cohort_size: 256
model: {preset: baseline, dtype: bfloat16}
client: {epochs: 10, batch_size: 120, unit: seconds, learning_rate: 0.4}
server:
  optimizer: lamb
  learning_rate: 0.006
  decay: exponential
  decay_start: 1000
  decay_period: 500
  decay_factor: 0.6
