# A starting model from a random tenth of Common Voice's speakers.
extends: paper/common_voice_central
partition: {public_share: 0.1}
