# Federated training from scratch on all 960 hours of LibriSpeech.
extends: paper/common_voice_scratch
cohort_size: 8
splits:
  train: [train-clean-100, train-clean-360, train-other-500]
  dev: dev-other
  test: test-other
client: {batch_size: 360}
