# A seed from the clients' own domain or from synthetic speech, × local steps × clipping.
stages:
  seed:
    extends: small/seed
    grid:
      domain: {same: {}, other: {data: null, partition.public_share: 0}}
  main:
    extends: small/seeded
    init_from: seed
    settings: {privacy.sigma: 0.003}
    grid:
      domain: {same: {}, other: {server.learning_rate: 0.045}}
      client.steps: [2, 8]
      clipping:
        global: {clipping.kind: global, diagnostics.every: 80}
        uniform: {clipping.kind: per_layer, clipping.split: uniform}
        dim: {clipping.kind: per_layer, clipping.split: dim}
