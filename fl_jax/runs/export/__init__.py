"""A run's model as a folder to publish, with its ε and a model card."""
