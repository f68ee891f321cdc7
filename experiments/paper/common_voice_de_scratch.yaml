# From scratch on Common Voice German, with the English recipe. The alphabet comes with `data`.
extends: paper/common_voice_scratch
