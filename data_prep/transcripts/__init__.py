"""From users' transcripts to the text that is trained on."""
