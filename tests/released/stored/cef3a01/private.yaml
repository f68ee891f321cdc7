data: corpus
partition: {public_share: 0.25}
devices: 2
model: {blocks: 1, width: 8, heads: 2, dropout: 0.0, layer_drop: 0.0}
augment: {frequency_masks: 0, time_masks: 0}
checkpoint: {every: 3, keep: 1}
speed: {shapes: 1}

rounds: 9
cohort_size: 3
freeze: [front_end.*]
client: {steps: 1, batch_size: 2}
server: {optimizer: lamb, learning_rate: 0.02}
clipping: {kind: global}
evaluation: {every: 2}
