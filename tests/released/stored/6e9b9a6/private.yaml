
data: corpus
devices: 2
partition: {public_share: 0.25}
model: {blocks: 1, width: 8, heads: 2, dropout: 0.1, layer_drop: 0.0}
augment: {frequency_masks: 1, frequency_width: 4, time_masks: 0}
checkpoint: {every: 3, keep: 1}
speed: {shapes: 1}

cohort_size: 5
client: {steps: 2, batch_size: 2}
server: {optimizer: lamb, learning_rate: 0.02, decay: cosine, decay_factor: 0.1}
clipping: {kind: per_layer, split: dim}
privacy: {noise_multiplier: 1.5, delta: 0.001}
evaluation: {every: 2}
