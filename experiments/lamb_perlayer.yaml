# Private training from scratch on synthetic speech: server LAMB and per-layer clipping.
rounds: 160
cohort_size: 256
model: {preset: tiny, dropout: 0.0, layer_drop: 0.0}
augment: {frequency_masks: 0, time_masks: 0}
client: {steps: 2, batch_size: 2, learning_rate: 0.2}
server:
  optimizer: lamb
  learning_rate: 0.03
  decay: cosine
  decay_start: 60
  decay_factor: 0.05
clipping: {kind: per_layer, bound: 0.01, split: dim}
privacy: {noise_multiplier: 0.61}
evaluation: {every: 20}
speed: {shapes: 7}
