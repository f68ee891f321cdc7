# The central baseline on all 960 hours of LibriSpeech.
extends: paper/common_voice_central
splits:
  train: [train-clean-100, train-clean-360, train-other-500]
  dev: dev-other
  test: test-other
