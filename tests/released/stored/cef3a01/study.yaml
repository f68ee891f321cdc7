
extends: private.yaml
settings: {rounds: 1, privacy.noise_multiplier: 1.5, privacy.delta: 0.001, init_from: export}
tune: {server.learning_rate: [0.01, 0.02], client.learning_rate: [0.1, 0.2]}
trials: 2
