# The gain from per-layer clipping in a model whose own ε is 8. Synthetic speech has enough speakers.
seeds: [0, 1, 2]
stages:
  start:
    extends: lars_seed
  main:
    extends: lamb_perlayer_seeded
    init_from: start
    tune: {server.learning_rate: [0.005, 0.015, 0.045]}
    grid:
      clipping:
        global: {clipping.kind: global, clipping.split: uniform, diagnostics.every: 40}
        dim:
          clipping: {kind: per_layer, split: dim}
          tune.server.learning_rate: [0.005, 0.015, 0.045, 0.135]
