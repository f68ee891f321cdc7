# Plain averaging against the methods whose clients have a memory, from scratch and without noise.
extends: small/scratch
settings: {evaluation.every: 300}
seeds: [0, 1, 2]
tune: {server.learning_rate: [0.01, 0.03, 0.09]}
grid:
  method:
    plain: {}
    scaffold: {client.correction: scaffold}
    personal_norms: {local: ["*norm*"]}
    top_k: {aggregator: {kind: "fl_jax:TopK", options: {share: 0.01}}}
