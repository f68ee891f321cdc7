"""What speech models share: features, batches, augmentation, CTC, tokens and error rates."""
