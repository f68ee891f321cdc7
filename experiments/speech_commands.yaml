# Real speech from scratch, with server LAMB and per-layer clipping, and no noise.
# Prepare it first: fl-jax prepare speech_commands --source PATH --out DIR
data: ???
rounds: 1600
cohort_size: 48
model: {preset: tiny, dropout: 0.1, layer_drop: 0.0}
augment: {frequency_masks: 1, frequency_width: 15, time_masks: 1}
client: {steps: 2, batch_size: 2, learning_rate: 0.2}
server:
  optimizer: lamb
  learning_rate: 0.015
  warmup_rounds: 10
  decay: cosine
  decay_factor: 0.05
clipping: {kind: per_layer, bound: 0.01, split: dim}
evaluation: {every: 200}
checkpoint: {every: 200}
