import csv

import numpy as np
import pytest
import soundfile

import fl_jax
from fl_jax.data_prep.prepare import prepare
from tests.training.small_runs import small


@pytest.fixture(scope="session")
def finished(corpus, tmp_path_factory):
    """A small private run's folder, and its summary. Tests that change it take a copy."""
    out = tmp_path_factory.mktemp("run")
    return out, fl_jax.run("lamb_perlayer", small(corpus, out, "diagnostics.every=2"))


@pytest.fixture(scope="session")
def make_corpus(tmp_path_factory):
    """Prepares rows of (split, speaker, text, seconds), whose audio is noise."""

    def make(rows, **options):
        folder, rng = tmp_path_factory.mktemp("manifest"), np.random.default_rng(0)
        with (folder / "rows.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerow(["audio", "split", "speaker", "text"])
            for number, (*cells, seconds) in enumerate(rows):
                soundfile.write(
                    folder / f"{number}.wav", rng.normal(0, 0.1, int(16000 * seconds)), 16000
                )
                csv.writer(file).writerow([f"{number}.wav", *cells])
        prepare("manifest", folder / "prepared", source=folder / "rows.csv", **options)
        return folder / "prepared"

    return make
