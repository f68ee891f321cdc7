# Speakers as clients, against a random client for each utterance.
extends: small/scratch
grid:
  partition.kind: [speaker, iid]
