# Noise × clipping at one ε, on a new head for wav2vec2.
extends: wav2vec2_commands
settings:
  rounds: 120
  cohort_size: 69  # A twentieth of Speech Commands' speakers, so six turns for each.
  privacy.epsilon: 4
  evaluation.every: 120
  checkpoint.every: 120
seeds: [0, 1, 2]
tune: {server.learning_rate: [0.015, 0.04, 0.1]}
grid:
  noise:
    poisson: {sampling: poisson}
    separated: {sampling: separated}
    blt: {sampling: separated, privacy.noise: blt}
    banded: {sampling: poisson, privacy.noise: banded}
  clipping:
    fixed: {clipping.kind: global}
    adaptive: {clipping.kind: adaptive, clipping.count_noise: 7}
