"""From logits to text: greedy decoding, beam search and language models."""
