"""The paper's recogniser."""
