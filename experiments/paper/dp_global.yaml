# The main DP run, with global clipping: from paper/librispeech_seed, on Common Voice 13 English.
# Its own ε is astronomical. The small ε belongs to the larger deployment named below.
extends: paper/common_voice_seeded
cohort_size: 1024
partition: {public_share: 0.0}
client: {steps: 10}
clipping: {kind: global, bound: 0.01}
privacy: {sigma: 3.0e-6, max_delta: 1.0e-9}
extrapolate: {population: 69506000, cohort_size: 204800}
