# On Common Voice German, from paper/common_voice_seed trained on the same `data`.
extends: paper/common_voice_seeded
