"""The record from which every ε of a run is computed."""
