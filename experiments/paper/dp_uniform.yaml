# The main DP run, with the same bound for every layer.
extends: paper/dp_global
clipping: {kind: per_layer, split: uniform}
