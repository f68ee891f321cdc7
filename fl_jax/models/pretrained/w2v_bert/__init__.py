"""w2v-BERT 2.0 (arXiv:2312.05187), a Conformer over log-mels."""
