# From scratch on Common Voice French, with the English recipe. The alphabet comes with `data`.
extends: paper/common_voice_scratch
