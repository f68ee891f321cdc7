"""From settings to parts; the training loop; evaluation."""
