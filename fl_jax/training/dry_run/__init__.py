"""What an experiment would cost, found without training."""
