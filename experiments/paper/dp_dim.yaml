# The main DP run, with bounds that follow the size of each layer.
extends: paper/dp_global
clipping: {kind: per_layer, split: dim}
