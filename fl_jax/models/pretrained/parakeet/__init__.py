"""Parakeet: a FastConformer under a CTC head, or under an RNN-T or TDT transducer."""
