"""What speech models share: features, batches, augmentation, CTC, tokens, decoding and scores."""
