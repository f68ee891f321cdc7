# Reads no client's transcript. The starting model labels each clean clip, and the client learns
# that label from the clip under SpecAugment.
extends: parakeet_private
teacher: start
pretrained: {augment: true, temperature: 1}
augment: {frequency_masks: 2, frequency_width: 20, time_masks: 4, time_width: 10000, time_share: 0.05}
client: {steps: 1}
server: {learning_rate: 0.3}
