# Adapts Parakeet to any English corpus, at its own ε ≤ 8.
data: ???
init_from: hf:nvidia/parakeet-ctc-0.6b
rounds: 12
# Everyone, if they are no more than this: at one ε, that leaves the least noise on the mean.
cohort_size: 128
max_cohort_share: 1
sampling: poisson
# Few enough weights to rise above the noise of a hundred speakers.
train: ["encoder.layers.[0-9].norm_out.bias", "encoder.layers.1[01].norm_out.bias"]
pretrained: {temperature: 1.5}
partition: {most_utterances: 12}
# Every gradient has the same length, so that no utterance drowns another.
client: {steps: 2, batch_size: 1, learning_rate: 1, clip_norm: 0.01}
# Adam divides by the noise. With this epsilon, less noise does not make its steps far longer.
server: {optimizer: adam, learning_rate: 0.5, beta1: 0.5, epsilon: 1.5e-4, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
checkpoint: {every: 2}
speed: {shapes: 7}
