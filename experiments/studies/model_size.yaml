# Width and depth × clipping. Each size has a seed of its own.
stages:
  seed:
    extends: small/seed
    grid:
      size: &sizes
        base: {}
        wide: {model.width: 64, model.mlp: 128}
        deep: {model.blocks: 8}
  main:
    extends: small/seeded
    init_from: seed
    settings: {privacy.sigma: 0.003}
    grid:
      size: *sizes
      clipping:
        global: {clipping.kind: global, diagnostics.every: 80}
        uniform: {clipping.kind: per_layer, clipping.split: uniform}
        dim: {clipping.kind: per_layer, clipping.split: dim}
