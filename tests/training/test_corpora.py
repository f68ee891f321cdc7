import numpy as np
import pytest

from fl_jax import UsageError
from fl_jax.config.files import load_config
from fl_jax.data import partition
from fl_jax.runs.corpora import open_corpus
from fl_jax.runs.sources.own_model import new_tokenizer


def opened(folder, *overrides, experiment="lamb_perlayer"):
    return open_corpus(load_config(experiment, [f"data={folder}", *overrides]))


def texts(utterances, clients):
    return [sorted(utterances.text(index) for index in client) for client in clients]


def test_joined_splits_merge_a_speaker(make_corpus):
    rows = [("a", "ann", "one"), ("a", "bo", "two"), ("b", "ann", "three"), ("test", "cy", "four")]
    folder = make_corpus([(*row, 0.1) for row in rows])
    train = opened(folder, "splits.train=a,b,a", "splits.dev=null").train
    assert texts(train, partition.by_speaker(train)) == [["one", "three"], ["two"]]


def test_iid_clients_share_out_every_utterance_and_mix_speakers(corpus):
    train = opened(corpus).train
    clients = partition.iid(train, seed=0)
    assert len(clients) == 40
    assert sorted(np.concatenate(clients)) == list(range(len(train)))
    assert sum(len(set(train.speaker_index[client])) > 1 for client in clients) > 20


def test_the_public_share_is_seeded_and_apart_from_the_clients(corpus):
    share = "partition.public_share=0.2"
    federated, central = (
        opened(corpus, share, "seed=5"),
        opened(corpus, share, experiment="central"),
    )
    assert central.train.speakers == federated.public.speakers
    assert len(opened(corpus, share, "partition.shares=by_count").public.speakers) == 8
    assert (
        sorted(central.train.speakers + federated.train.speakers) == opened(corpus).train.speakers
    )
    assert opened(corpus, share, "partition.seed=1").public.speakers != central.train.speakers


def test_dev_and_test_speakers_are_held_out_where_a_corpus_has_none(make_corpus):
    folder = make_corpus(
        [("train", f"s{'x' * (n % 20)}", f"s{'x' * (n % 20)}", 0.1) for n in range(40)]
    )
    found = opened(folder, "partition.shares=by_count")
    parts = [found.train, found.dev, found.test]
    assert [len(part.speakers) for part in parts] == [16, 2, 2]
    assert len({name for part in parts for name in part.speakers}) == 20
    for part in parts:
        assert texts(part, partition.by_speaker(part)) == [[name] * 2 for name in part.speakers]
    with pytest.raises(UsageError, match="Too few training speakers"):
        opened(folder, "partition.held_out_share=0.5")


def tokenizer(corpus, *overrides):
    config = load_config(
        "lamb_perlayer", [f"data={corpus}", "tokenizer.kind=sentencepiece", *overrides]
    )
    return new_tokenizer(config.tokenizer, open_corpus(config))


def test_subwords_come_from_public_text_or_a_file_and_never_from_the_clients(corpus, tmp_path):
    with pytest.raises(UsageError, match="public text"):
        tokenizer(corpus)
    (tmp_path / "text").write_text("Banana bandana!\r\n\r\n" * 50, "utf-8-sig")
    trained = tokenizer(corpus, f"tokenizer.text={tmp_path / 'text'}", "tokenizer.pieces=36")
    (tmp_path / "model").write_bytes(trained.model)
    loaded = tokenizer(corpus, f"tokenizer.model={tmp_path / 'model'}")
    assert list(loaded.encode("banana")) == list(trained.encode("banana"))
    assert len(loaded.encode("banana")) < 4 < len(loaded.encode("seven"))
    with pytest.raises(UsageError, match="not a sentencepiece model"):
        tokenizer(corpus, f"tokenizer.model={tmp_path / 'text'}")
