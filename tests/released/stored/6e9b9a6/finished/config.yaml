data: /srv/study/corpus
out: /srv/study/finished
rounds: 3
cohort_size: 5
seed: 0
devices: 2
init_from: /srv/study/public
new_head: false
freeze: []
mode: federated
sampling: poisson
synthetic:
  speakers: 10000
  seed: 0
splits:
  train:
  - train
  dev: dev
  test: test
partition:
  kind: speaker
  public_share: 0.25
  held_out_share: 0.1
  seed: 0
tokenizer:
  kind: auto
  pieces: 256
  text: null
  model: null
limits:
  seconds: 30.0
  tokens: 400
model:
  preset: tiny
  blocks: 1
  width: 8
  mlp: null
  heads: 2
  layer_norm: pre
  positions: cape
  dropout: 0.1
  layer_drop: 0.0
  dtype: float32
  remat: false
  attention: plain
  custom: null
  options: {}
augment:
  frequency_masks: 1
  frequency_width: 4
  time_masks: 0
  time_width: 50
  time_share: 0.1
client:
  optimizer: sgd
  learning_rate: 0.2
  clip_norm: 1.0
  momentum: null
  beta1: null
  beta2: null
  epsilon: null
  weight_decay: null
  trust_coefficient: null
  options: {}
  steps: 2
  epochs: null
  batch_size: 2.0
  unit: utterances
  shuffle: true
  proximal: 0.0
  weight_cap: null
server:
  optimizer: lamb
  learning_rate: 0.02
  clip_norm: null
  momentum: null
  beta1: null
  beta2: null
  epsilon: null
  weight_decay: null
  trust_coefficient: null
  options: {}
  warmup_rounds: 0
  decay: cosine
  decay_start: 0
  decay_period: 3
  decay_factor: 0.1
clipping:
  kind: per_layer
  bound: 0.01
  split: dim
  rule: rescale
  power: 0.5
  budgets: {}
  options: {}
privacy:
  noise_multiplier: 1.5
  sigma: null
  epsilon: null
  delta: 0.001
  accountant: pld
  secret_seed: false
extrapolate:
  population: null
  cohort_size: null
  delta: null
evaluation:
  every: 2
diagnostics:
  every: null
checkpoint:
  every: 3
  keep: 1
hosts:
  coordinator: null
  count: null
  index: null
  slurm: false
speed:
  clients_per_chunk: null
  shapes: 1
  cache_mb: 1024
