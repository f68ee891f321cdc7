# A seed for speech_commands_private: central training on a public tenth of the speakers.
extends: central
data: ???
rounds: 4000
cohort_size: 1
partition: {public_share: 0.1}
model: {blocks: 4, width: 48, mlp: 96}
server: {weight_decay: 0.1}
checkpoint: {every: 1000}
