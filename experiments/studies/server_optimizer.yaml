# The server's optimizer, from scratch and from a seed. No clipping and no noise.
seeds: [0, 1, 2]
stages:
  seed: {extends: small/seed, seeds: [0]}
  scratch:
    extends: small/scratch
    grid:
      optimizer: &optimizers
        lamb: {server.optimizer: lamb, tune.server.learning_rate: [0.01, 0.03, 0.09]}
        adam: {server.optimizer: adam, tune.server.learning_rate: [0.002, 0.006, 0.018, 0.054]}
        lars: {server.optimizer: lars, tune.server.learning_rate: [3, 9, 27]}
        sgd: {server.optimizer: sgd, tune.server.learning_rate: [3, 9, 27, 81]}
  seeded:
    extends: small/seeded
    init_from: seed
    grid: {optimizer: *optimizers}
