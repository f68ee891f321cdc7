# Real speech at its own ε ≤ 8: from speech_commands_seed, on the other nine tenths of the speakers.
data: ???
init_from: ???
rounds: 60
cohort_size: 629
sampling: poisson
partition: {public_share: 0.1}
model: {blocks: 4, width: 48, mlp: 96, dropout: 0.1, layer_drop: 0.0}
augment: {frequency_masks: 0, time_masks: 0}
# The front end would take half of each update's norm, and gain almost nothing from it.
freeze: [front_end.*]
# At this rate, only a client whom the model gets wrong reaches the bound.
client: {epochs: 2, batch_size: 1, learning_rate: 0.001, clip_norm: 4}
server: {optimizer: lamb, learning_rate: 0.015, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 20}
checkpoint: {every: 20}
