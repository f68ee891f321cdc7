"""From a round's clients to padded waves of speech."""
