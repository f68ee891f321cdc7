# A public Whisper with adapters in its decoder, at its own ε ≤ 8.
data: ???
init_from: hf:openai/whisper-tiny
rounds: 30
cohort_size: 140
max_cohort_share: 0.3
sampling: poisson
# Whisper's encoder hears 30 s, however short the clip: each takes as long as that, and 2.3 MB.
partition: {most_utterances: 1}
lora: {rank: 4, layers: [decoder.*.out_proj, decoder.*.fc2]}
client: {steps: 1, batch_size: 1, learning_rate: 0.01, clip_norm: null}
# Not LAMB, under which a factor that starts at zero hardly moves.
server: {optimizer: adam, learning_rate: 0.005, decay: cosine, decay_factor: 0.05}
clipping: {kind: global, bound: 0.01}
privacy: {epsilon: 8, max_delta: 1.0e-4}
evaluation: {every: 30}
checkpoint: {every: 10}
