"""Runs a program for each client, on any devices. It knows nothing of privacy or speech."""
