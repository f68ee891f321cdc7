"""The prepared folder, and how it is written."""
