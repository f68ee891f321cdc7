"""Speech corpora: from a publisher's layout to a prepared folder, and back as utterances."""
