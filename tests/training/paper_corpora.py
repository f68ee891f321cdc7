"""Prepared folders with the index of a full corpus, and no audio. A dry run needs no more."""

from fl_jax.training.bench.made_up import COMMON_VOICE, LIBRISPEECH, write_index_only

# The speakers of each split.
CORPORA = {
    "librispeech": (
        LIBRISPEECH,
        {"train-clean-100": 251, "train-clean-360": 921, "train-other-500": 1166}
        | {"dev-other": 2, "test-other": 2},
    ),
    "common_voice": (COMMON_VOICE, {"train": 34_753, "dev": 2, "test": 2}),
}


def write_corpus(kind, folder, share=1.0):
    spread, splits = CORPORA[kind]
    folder.mkdir()
    speakers = {name: max(round(share * count), 2) for name, count in splits.items()}
    return write_index_only(folder, spread, speakers)
