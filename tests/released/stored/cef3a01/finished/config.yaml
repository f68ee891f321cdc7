data: /srv/stored/cef3a01/corpus
out: /srv/stored/cef3a01/finished
rounds: 9
cohort_size: 3
max_cohort_share: null
seed: 0
devices: 2
init_from: null
new_head: false
shrink_norms: 1.0
train: []
freeze:
- front_end.*
local: []
mode: federated
sampling: poisson
drop_out: 0.0
trackers:
- tensorboard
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
  shares: by_name
  most_utterances: null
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
  dropout: 0.0
  layer_drop: 0.0
  dtype: float32
  remat: false
  attention: plain
  custom: null
  options: {}
pretrained:
  blocks: null
  dropout: 0.0
  language: null
  temperature: 1.0
  blank_bonus: 0.0
  blank_offsets: []
lora:
  rank: null
  layers: []
  freeze_random: null
augment:
  frequency_masks: 0
  frequency_width: 30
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
  steps: 1
  epochs: null
  batch_size: 2.0
  unit: utterances
  shuffle: true
  proximal: 0.0
  correction: null
  weighting: equal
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
  decay: none
  decay_start: 0
  decay_period: null
  decay_factor: null
clipping:
  kind: global
  bound: 0.01
  split: uniform
  rule: rescale
  power: 0.5
  budgets: {}
  quantile: 0.5
  rate: 0.2
  count_noise: null
  options: {}
aggregator:
  kind: null
  options: {}
privacy:
  noise_multiplier: 1.5
  sigma: null
  epsilon: null
  delta: 0.001
  max_delta: 1.0e-05
  noise: independent
  bits: 16
  separation: null
  accountant: pld
  secret_seed: true
  new_speakers: false
  searched: false
extrapolate:
  population: null
  cohort_size: null
  delta: null
canaries:
  speakers: 0
  repeats: 8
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
  features: auto
  cache_mb: 1024
  disk_cache_gb: 50.0
