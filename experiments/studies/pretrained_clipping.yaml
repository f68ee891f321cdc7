# Clipping × ε × LAMB or Adam, on wav2vec2's last LayerNorm and a new head.
extends: wav2vec2_commands
settings:
  rounds: 40
  cohort_size: 126
  train: [lm_head.*, encoder.layers.9.final_layer_norm.*]
  partition.public_share: 0.1
  evaluation.every: 40
  checkpoint.every: 40
  client.batch_size: 2
stages:
  lamb:
    seeds: [0, 1, 2]
    settings: {server.optimizer: lamb}
    tune: {server.learning_rate: [0.11, 0.14, 0.18]}
    grid:
      privacy.epsilon: [8, 2]
      clipping: &rules
        global: {clipping.kind: global}
        uniform: {clipping.kind: per_layer, clipping.split: uniform}
        dim: {clipping.kind: per_layer, clipping.split: dim}
        measured: {clipping.kind: per_layer, clipping.split: public}
  adam:
    tune: {server.learning_rate: [0.015, 0.03, 0.06]}
    grid:
      privacy.epsilon: [8, 2]
      clipping: *rules
