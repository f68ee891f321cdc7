# From paper/librispeech_seed, on the other 860 hours.
extends: paper/librispeech_scratch
init_from: ???
splits: {train: [train-clean-360, train-other-500]}
client: {learning_rate: 0.2}
server: {learning_rate: 0.003, decay_period: 250}
