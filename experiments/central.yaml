# Central training of the tiny model, for a baseline or a seed. Add data=DIR for real speech.
mode: central
rounds: 3000
cohort_size: 2
model: {preset: tiny, dropout: 0.1, layer_drop: 0.0}
augment: {frequency_masks: 1, frequency_width: 15, time_masks: 1}
client: {batch_size: 16}
server:
  optimizer: adamw
  learning_rate: 0.003
  clip_norm: 1.0
  warmup_rounds: 100
  decay: cosine
  decay_factor: 0.05
evaluation: {every: 500}
checkpoint: {every: 500}
speed: {shapes: 7}
