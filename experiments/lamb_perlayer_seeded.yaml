# Where per-layer clipping beats global clipping, at an own ε ≤ 8. Run lars_seed first.
extends: small/seeded
data: null
init_from: runs/lars_seed
rounds: 40
cohort_size: 600
sampling: poisson
partition: {public_share: 0.01}
client: {steps: 1}
server: {learning_rate: 0.045}
clipping: {kind: per_layer, split: dim}
privacy: {epsilon: 8, max_delta: 1.0e-5}
