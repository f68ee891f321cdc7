"""wav2vec2 (arXiv:2006.11477) and HuBERT (arXiv:2106.07447), which share one network."""
