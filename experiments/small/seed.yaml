# A seed for small/seeded, from a public tenth of the speakers. With data=null it is synthetic.
extends: central
rounds: 2000
cohort_size: 1
synthetic: {speakers: 1500}
partition: {public_share: 0.1}
model: {blocks: 2, width: 32, mlp: 64}
server: {learning_rate: 0.005, weight_decay: 0.1}
checkpoint: {every: 2000}
