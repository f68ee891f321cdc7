"""Runs a model over utterances on the devices. The beam search is in `speech.decoding`."""
