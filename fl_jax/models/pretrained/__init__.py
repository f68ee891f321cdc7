"""Public recognisers, as transformers saves them."""
