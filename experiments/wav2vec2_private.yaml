# Adapts a public wav2vec2 to any English corpus, at its own ε ≤ 8. The settings were chosen on
# speechocean762's dev split.
data: ???
init_from: hf:facebook/wav2vec2-base-960h
rounds: 20
cohort_size: 48
max_cohort_share: 0.3
sampling: poisson
# Few enough weights to rise above the noise of a hundred speakers, and some in every block.
train: [encoder.layers.*.final_layer_norm.bias]
pretrained: {temperature: 2, blank_offsets: [2, 1.5, 2.5, 1, 3, 0.5, 0]}
partition: {most_utterances: 6}
# One gradient, which always reaches the bound. The mean of two utterances has more signal in it.
client: {steps: 1, batch_size: 2, learning_rate: 1, clip_norm: null}
server: {optimizer: adam, learning_rate: 0.006, beta1: 0.5, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 20}
checkpoint: {every: 2}
speed: {cache_mb: 2048, shapes: 7}
