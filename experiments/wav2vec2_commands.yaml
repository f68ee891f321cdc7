# A new head on a public wav2vec2, at its own ε ≤ 8. It suits a few words from a thousand speakers,
# and ruins the model for sentences. The settings were chosen on Speech Commands' dev split.
data: ???
init_from: hf:facebook/wav2vec2-base-960h
rounds: 160
cohort_size: 280
sampling: poisson
# The top two blocks have specialised in audiobooks: a head learns more from the tenth.
pretrained: {blocks: 10}
new_head: true
train: [lm_head.*]
# One gradient of up to four clips. Only a client whom the model gets wrong reaches the bound.
client: {steps: 1, batch_size: 4, learning_rate: 0.1, clip_norm: null}
server: {optimizer: adam, learning_rate: 0.04, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.2}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 20}
checkpoint: {every: 20}
speed: {cache_mb: 2048}
