"""From users' recordings to the audio that is stored."""
