"""What speech models share: front ends, batches, augmentation, CTC, tokens and error rates."""
