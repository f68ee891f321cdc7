"""What becomes of a trained model: transcribing, scoring and exporting."""
