# The paper's main DP table at full size, for a cluster: each run took its authors 1,100 A100-hours.
# fl-jax sweep paper_dp seed:data=data/librispeech main:data=data/cv_en --cell N
stages:
  seed: {extends: paper/librispeech_seed}
  main:
    extends: paper/dp_global
    init_from: seed
    grid:
      sigma:
        0: {privacy.sigma: 0}
        1e-6: {privacy.sigma: 1.0e-6}
        3e-6: {privacy.sigma: 3.0e-6}
        1e-5: {privacy.sigma: 1.0e-5, extrapolate.population: 6950600}
        3e-5: {privacy.sigma: 3.0e-5, extrapolate.population: 1737650, extrapolate.cohort_size: 51200}
      clipping:
        global: {}
        uniform: {clipping.kind: per_layer, clipping.split: uniform}
        dim: {clipping.kind: per_layer, clipping.split: dim}
    published:
      - {sigma: 0, clipping: global, wer: 18.9}
      - {sigma: 0, clipping: uniform, wer: 19.1}
      - {sigma: 1e-6, clipping: global, wer: 26.7}
      - {sigma: 1e-6, clipping: uniform, wer: 19.5}
      - {sigma: 1e-6, clipping: dim, wer: 19.3}
      - {sigma: 3e-6, clipping: global, wer: 31.1}
      - {sigma: 3e-6, clipping: uniform, wer: 21.2}
      - {sigma: 3e-6, clipping: dim, wer: 20.4}
      - {sigma: 1e-5, clipping: global, wer: 35.2}
      - {sigma: 1e-5, clipping: uniform, wer: 25.0}
      - {sigma: 1e-5, clipping: dim, wer: 23.7}
      - {sigma: 3e-5, clipping: uniform, wer: 29.3}
      - {sigma: 3e-5, clipping: dim, wer: 28.2}
