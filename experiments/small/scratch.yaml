# What the small-scale studies vary: a 54k-parameter model on Speech Commands, in under a minute.
data: ???
rounds: 300
cohort_size: 24
model: {blocks: 2, width: 32, mlp: 64, dropout: 0.0, layer_drop: 0.0}
augment: {frequency_masks: 1, frequency_width: 15, time_masks: 1}
client: {steps: 2, batch_size: 2, learning_rate: 0.2}
server: {optimizer: lamb, learning_rate: 0.03, decay: cosine, decay_factor: 0.05}
privacy: {max_delta: 1.0e-4}
evaluation: {every: 100}
checkpoint: {every: 500}
