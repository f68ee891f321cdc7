# Clipping × noise × LAMB or Adam.
stages:
  seed: {extends: small/seed}
  main:
    extends: small/seeded
    init_from: seed
    seeds: [0, 1, 2]
    settings: {sampling: poisson}
    grid:
      optimizer:
        lamb: {server.optimizer: lamb, tune.server.learning_rate: [0.0017, 0.005, 0.015, 0.045, 0.135]}
        adam: {server.optimizer: adam, tune.server.learning_rate: [0.002, 0.006, 0.018, 0.054]}
      privacy.sigma: [0, 0.003, 0.01]
      clipping:
        global: {clipping.kind: global, diagnostics.every: 80}
        uniform: {clipping.kind: per_layer, clipping.split: uniform}
        dim: {clipping.kind: per_layer, clipping.split: dim}
