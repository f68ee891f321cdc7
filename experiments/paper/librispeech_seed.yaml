# The starting model of the DP runs, from 100 hours of LibriSpeech.
extends: paper/librispeech_central
splits: {train: [train-clean-100]}
