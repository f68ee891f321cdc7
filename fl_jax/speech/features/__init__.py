"""Front ends: from audio to a model's input."""
