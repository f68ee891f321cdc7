import re
from pathlib import Path

import pytest

from fl_jax.config.files import load_config
from fl_jax.config.keys import key_types
from fl_jax.config.values import from_yaml, to_settings, to_yaml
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


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("seed", "010", 10),
        ("seed", "08", 8),
        ("seed", "1e20", 10**20),
        ("rounds", "1e3", 1000),
        ("rounds", "1_000", 1000),
        ("rounds", "10.0", 10),
        ("client.batch_size", "010", 10.0),
        ("privacy.delta", "1e-6", 1e-6),
        ("out", "1.10", "1.10"),
        ("out", "1e3", "1e3"),
        ("out", "2026-01-02", "2026-01-02"),
        ("data", "12:30", "12:30"),
        ("splits.test", "no", "no"),
        ("splits.train", "[007, no]", ["007", "no"]),
        ("model.options", "{width: 010, mode: 1, on_: no}", {"width": 10, "mode": 1, "on_": False}),
        ("evaluation.every", "${rounds}", 160),
        ("out", "runs/${rounds}", "runs/160"),
        ("out", r"a\${b}", "a${b}"),
    ],
)
def test_a_value_means_the_same_in_a_file_an_override_and_a_stored_run(tmp_path, key, typed, meant):
    (tmp_path / "c.yaml").write_text(f"extends: lamb_perlayer\n{key}: {typed}\n")
    overridden = load_config("lamb_perlayer", [f"{key}={typed}"])
    stored = from_yaml(to_yaml(overridden), "")
    for config in (load_config(tmp_path / "c.yaml"), overridden, stored):
        found = to_settings(config)[key]
        assert (found, type(found)) == (meant, type(meant))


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
        ("rounds=${rounds}", "^rounds: "),
        ("out=${nope}", "^out: .*nope"),
        ("model.options=${model}", "^model.options: "),
        ("sampling=${rounds}", "^sampling: "),
        ("freeze=${rounds}", "^freeze: "),
        ("rounds=${client.learning_rate}", "^rounds: .*0.2"),
        ("out=${", "^out: "),
        ("freeze=[${rounds}]", "in quotes"),
        ("rounds=1e-3", "^rounds: "),
        ("rounds=1e999999999", "^rounds: "),
        ("model.blocks=1000000", "model.blocks cannot exceed 1,000"),
        ("model.width=1e9", "model.width cannot exceed"),
        ("model.blocks=1000 model.width=8192", "parameters, and the limit is"),
        ("client.steps=1e12", "client.steps cannot exceed"),
        ("rounds=1e12", "rounds cannot exceed"),
        ("cohort_size=1e12", "cohort_size cannot exceed"),
        ("devices=1e6", "devices cannot exceed"),
        ("synthetic.speakers=1e9", "synthetic.speakers cannot exceed"),
        ("server.warmup_rounds=1e12", "server.warmup_rounds cannot exceed"),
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
        ("rounds: 1:30", "bad.yaml: rounds: .*1:30"),
        ("rounds: yes", "bad.yaml: rounds: "),
        ("evaluation: {every: ${rounds}}", "in quotes"),
        ("roun", "key: value"),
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
