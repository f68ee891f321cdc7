# Adapts a public wav2vec2 to any English corpus, at its own ε ≤ 8. The settings were chosen on
# speechocean762's dev split.
data: ???
init_from: hf:facebook/wav2vec2-base-960h
rounds: 60
cohort_size: 64
max_cohort_share: 0.2
sampling: poisson
# Few enough weights to rise above the noise of a hundred speakers, and some in every block.
train: [encoder.layers.*.final_layer_norm.bias]
pretrained: {temperature: 2, blank_offsets: [2, 1, 3, 0, 4]}
partition: {most_utterances: 6}
# One gradient of one utterance, which always reaches the bound.
client: {steps: 1, batch_size: 1, learning_rate: 1, clip_norm: null}
server: {optimizer: adam, learning_rate: 0.004, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 60}
checkpoint: {every: 5}
speed: {cache_mb: 2048}
