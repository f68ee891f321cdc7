# Adapts a public wav2vec2 to any English corpus, at its own ε ≤ 8. The settings were chosen on
# speechocean762's dev split.
data: ???
init_from: hf:facebook/wav2vec2-base-960h
rounds: 16
cohort_size: 48
max_cohort_share: 0.3
sampling: poisson
# Few enough weights to rise above the noise of a hundred speakers. Higher blocks learn only to
# favour the blank.
train: ["encoder.layers.[0-7].final_layer_norm.bias"]
pretrained: {blank_bonus: 2, temperature: 2, blank_offsets: [0.5]}
partition: {most_utterances: 6}
# Two gradients of equal length, so that neither utterance drowns the other.
client: {steps: 2, batch_size: 1, learning_rate: 1, clip_norm: 0.01}
# Adam divides by the noise. With this epsilon, less noise does not make its steps far longer.
server: {optimizer: adam, learning_rate: 0.0155, beta1: 0.5, epsilon: 1.0e-4, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 16}
checkpoint: {every: 2}
speed: {cache_mb: 2048, shapes: 7}
