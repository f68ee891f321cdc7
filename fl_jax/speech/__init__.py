"""The recogniser: features, augmentation, the model, CTC, tokens and error rates."""
