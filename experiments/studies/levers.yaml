# What the bound suggests: budgets measured on the public speakers, and frozen tensors.
stages:
  seed: {extends: small/seed}
  main:
    extends: small/seeded
    init_from: seed
    settings: {privacy.sigma: 0.01, clipping.kind: global}
    grid:
      lever:
        none: {diagnostics.every: 80}
        root_of_norm: {clipping.kind: per_layer, clipping.split: public, diagnostics.every: 80}
        norm: {clipping.kind: per_layer, clipping.split: public, clipping.power: 1}
        frozen_front_end: {freeze: [front_end.*], diagnostics.every: 80}
