"""Prepared folders with the index of a full corpus, and no audio. A dry run needs no more."""

import json

from fl_jax.bench.made_up import COMMON_VOICE, LIBRISPEECH, made_up_index
from fl_jax.data_prep import layout
from fl_jax.data_prep.text import ALPHABETS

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
    for seed, (name, speakers) in enumerate(splits.items()):
        index = made_up_index(spread, max(round(share * speakers), 2), seed)
        index.speakers[:] = [f"{name}/{speaker}" for speaker in index.speakers]
        index.save(layout.index_path(folder, name))
    report = {
        "format_version": layout.FORMAT_VERSION,
        "kind": kind,
        "language": "en",
        "alphabet": ALPHABETS["en"],
        "synthetic": True,
        "fingerprint": kind,
        "splits": {name: {} for name in splits},
    }
    layout.report_path(folder).write_text(json.dumps(report))
    return folder
