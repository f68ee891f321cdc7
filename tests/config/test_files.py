import re
from pathlib import Path

import pytest

from fl_jax.config.files import key_types, load_config, to_yaml
from fl_jax.errors import UsageError


def test_files_extend_one_another_and_overrides_win(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text("extends: lamb_perlayer\nrounds: 7\nclient.steps: 5")
    (tmp_path / "sub/mine.yaml").write_text("extends: base.yaml\nclient: {batch_size: 3}\nmodel:")
    config = load_config(tmp_path / "sub/mine.yaml", ["client.learning_rate=1e-2", "seed=010"])
    client = config.client
    assert (config.rounds, config.seed, config.clipping.kind) == (7, 10, "per_layer")
    assert (client.steps, client.batch_size, client.learning_rate) == (5, 3, 0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_written_config_reads_back_however_it_was_saved(tmp_path, encoding):
    config = load_config("lamb_perlayer", ["out=007", "data=données", "splits.train=a,b"])
    assert (config.out, config.splits.train) == ("007", ["a", "b"])
    (tmp_path / "c.yaml").write_text(to_yaml(config), encoding, newline="\r\n")
    assert load_config(tmp_path / "c.yaml") == config


def test_keywords_take_any_letter_case_and_import_paths_keep_theirs():
    typed = ["clipping.split=Dim", "server.optimizer=LAMB", "client.optimizer=my:Lion"]
    config = load_config("lamb_perlayer", typed)
    assert (config.clipping.split, config.server.optimizer) == ("dim", "lamb")
    assert config.client.optimizer == "my:Lion"


def test_the_default_folder_follows_the_overrides_but_not_their_order():
    def out(*overrides):
        return Path(load_config("lamb_perlayer", overrides).out)

    assert out() == Path("runs/lamb_perlayer")
    assert out("seed=1", "rounds=2") == out("rounds=2", "seed=1") != out("rounds=2", "seed=2")
    odd = [out("data=../a/b"), out("data=../a_b"), out("data=" + "x" * 400)]
    assert len(set(odd)) == 3
    assert all(path.parent == Path("runs") and len(path.name) < 200 for path in odd)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", "Did you mean rounds"),
        ("Rounds=3", "Did you mean rounds"),
        ("server.lerning_rate=1", "Did you mean server.learning_rate"),
        ("bound=1", "Did you mean clipping.bound"),
        ("model=tiny", "model.preset"),
        ("rounds", "key=value"),
        ("rounds=many", "rounds.*many"),
        ("rounds=0", "rounds must be"),
        ("seed=-1", "seed must be"),
        ("clipping.bound=nan", "clipping.bound must be"),
        ("clipping.split=size", "clipping.split.*uniform"),
        ("clipping.kind=none", "noise needs clipping"),
        ("model.width=30", "model.width"),
        ("client.epochs=2 client.steps=2", "client.steps and client.epochs"),
        ("server.decay=step", "server.decay_period"),
        ("privacy.delta=1", "privacy.delta"),
        ("splits.train=[", "splits.train"),
        ("freeze=[head.*,*.up.*]", "freeze.*begins with . in quotes"),
        ("clipping.budgets={*norm*:2}", "budgets.*begins with . in quotes"),
    ],
)
def test_a_mistaken_override_is_named(override, message):
    with pytest.raises(UsageError, match=message):
        load_config("lamb_perlayer", override.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client: {step: 2}", "bad.yaml: Unknown key client.step. Did you mean client.steps"),
        ("rounds: 2\nrounds: 3", "duplicate key"),
        ("rounds: 2: 3", "line 1"),
        ("- rounds", "not a list"),
        ("", "is empty"),
        ("extends: bad.yaml", "extends itself"),
        ("extends: lamb_perlayr", "Did you mean lamb_perlayer"),
        ("extends: speech_commands", "add data="),
    ],
)
def test_a_mistaken_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(tmp_path / "bad.yaml")


def test_the_docs_list_every_key_and_no_other():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_cells)) == {*key_types(), "extends"}
