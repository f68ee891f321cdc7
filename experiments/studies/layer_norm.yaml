# LayerNorm before or after each branch, with and without a warm-up, from scratch.
extends: small/scratch
grid:
  model.layer_norm: [pre, post]
  server.warmup_rounds: [0, 50]
