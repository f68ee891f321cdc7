# lamb_perlayer with subwords, learnt from the transcripts of a public 1% of the speakers.
# With data=DIR, give tokenizer.text, or say yourself which partition.public_share is public.
extends: lamb_perlayer
partition: {public_share: 0.01}
tokenizer: {kind: sentencepiece, pieces: 48}
