"""What is asked of a trained model: transcripts, scores, attacks and reports."""
