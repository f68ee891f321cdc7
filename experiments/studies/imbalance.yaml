# When per-layer clipping wins: from starting models whose layers' updates are unequal, or not.
seeds: [0, 1, 2, 3, 4]
stages:
  start:
    extends: small/seed
    grid:
      start:
        # As the paper's was trained. Without weight decay, the matrices grow and the norms shrink.
        lars:
          rounds: 3000
          server: {optimizer: lars, learning_rate: 6, momentum: 0.9, weight_decay: null}
          server.warmup_rounds: 0
          server.decay_start: 2200
        adamw: {}
  main:
    extends: small/seeded
    init_from: start
    settings: &private {sampling: poisson, evaluation.every: 80}
    tune: &rates {server.learning_rate: [0.005, 0.015, 0.045]}
    grid:
      start: &starts {lars: {}, adamw: {}}
      privacy.sigma: [0.001]
      clipping:
        global: &global
          clipping.kind: global
          diagnostics.every: 80
          tune.server.learning_rate: [0.0017, 0.005, 0.015, 0.045]
        uniform: &uniform {clipping.kind: per_layer, clipping.split: uniform}
        dim: &dim {clipping.kind: per_layer, clipping.split: dim}
  # The same starting models, with their imbalance turned down or up and no output changed.
  dial:
    extends: small/seeded
    init_from: start
    seeds: [0]
    settings: *private
    tune: *rates
    grid:
      start: *starts
      privacy.sigma: [0.001]
      shrink_norms: [0.25, 4]
      clipping: {global: *global, dim: *dim}
  less_noise:
    extends: small/seeded
    init_from: start
    seeds: [0]
    settings: *private
    tune: {server.learning_rate: [0.005, 0.015, 0.045, 0.135]}
    grid:
      start: *starts
      privacy.sigma: [0.0003]
      clipping: &rules
        global: {clipping.kind: global, diagnostics.every: 80}
        uniform: *uniform
        dim: *dim
  more_noise:
    extends: small/seeded
    init_from: start
    seeds: [0]
    settings: *private
    tune: {server.learning_rate: [0.0017, 0.005, 0.015, 0.045]}
    grid:
      start: *starts
      privacy.sigma: [0.003]
      clipping: *rules
