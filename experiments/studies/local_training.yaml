# One change at a time to what a client does, from scratch.
extends: small/scratch
settings: {diagnostics.every: 150}
grid:
  change:
    none: {}
    one_step: {client.steps: 1}
    six_steps: {client.steps: 6}
    batch_of_1: {client.batch_size: 1}
    batch_of_4: {client.batch_size: 4}
    no_shuffling: {client.shuffle: false}
    no_specaugment: {augment.frequency_masks: 0, augment.time_masks: 0}
    fedprox: {client.proximal: 1.0}
    weighting: {client.weight_cap: 8}
