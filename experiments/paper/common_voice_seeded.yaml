# From paper/common_voice_seed, on the other nine tenths of the speakers.
extends: paper/common_voice_scratch
init_from: ???
partition: {public_share: 0.1}
client: {learning_rate: 0.2}
server: {learning_rate: 0.002, decay_start: 750, decay_period: 750}
