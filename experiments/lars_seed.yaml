# A seed for lamb_perlayer_seeded, from a public 1% of the synthetic speakers. It is trained with
# LARS, as the paper's was, which leaves its layers' updates out of balance.
extends: small/seed
rounds: 3000
synthetic: {speakers: 10000}
partition: {public_share: 0.01}
server:
  optimizer: lars
  learning_rate: 6
  momentum: 0.9
  weight_decay: null
  warmup_rounds: 0
  decay_start: 2200
