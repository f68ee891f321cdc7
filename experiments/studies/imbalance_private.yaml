# The gain from per-layer clipping in a model whose own ε is 8. Synthetic speech has enough speakers.
seeds: [0, 1, 2]
settings: {data: null, synthetic.speakers: 10000, partition.public_share: 0.01}
stages:
  start:
    extends: small/seed
    settings:
      rounds: 3000
      server: {optimizer: lars, learning_rate: 6, momentum: 0.9, weight_decay: null}
      server.warmup_rounds: 0
      server.decay_start: 2200
  main:
    extends: small/seeded
    init_from: start
    settings:
      rounds: 40
      cohort_size: 600
      sampling: poisson
      client.steps: 1
      privacy: {epsilon: 8, max_delta: 1.0e-5}
    tune: {server.learning_rate: [0.005, 0.015, 0.045]}
    grid:
      clipping:
        global: {clipping.kind: global, diagnostics.every: 40}
        dim:
          clipping: {kind: per_layer, split: dim}
          tune.server.learning_rate: [0.005, 0.015, 0.045, 0.135]
