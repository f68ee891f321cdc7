"""All that a checkpoint holds is honoured as transformers does, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fl_jax
from fl_jax.cli.main import main
from fl_jax.runs.sources.stored_model import StoredModel
from fl_jax.speech.languages import same_language
from tests.pretrained import tiny
from tests.pretrained.runs import tune
from tests.pretrained.tiny import amend, transformers

GENERATION = "generation_config.json"


@pytest.fixture(scope="module")
def saved_whisper(tmp_path_factory):
    tiny.whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture
def whisper(saved_whisper, tmp_path):
    return shutil.copytree(saved_whisper, tmp_path / "whisper")


def model_in(folder, language=None):
    content = StoredModel(folder).content()
    return (content.in_language(language, is_asked=False) if language else content).for_inference()


def prompt(folder, language=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = model_in(folder, language).rules.prompt[1:]
    return " ".join(tokenizer.decode([x]).strip("<|>") if x >= 0 else "?" for x in tokens)


def with_tensors(folder, **tensors):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | tensors, path, {"format": "pt"})


def test_each_of_whispers_languages_is_found_by_its_code_and_by_every_name():
    table = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    tokens = {f"<|{code}|>" for code in table.values()}
    others = {"fra": "fr", "fre": "fr", "pt_BR": "pt", "nb": "no", "jv": "jw", "Deutsch": "de"}
    for name, code in (table | {code: code for code in table.values()} | others).items():
        assert same_language(name.title(), tokens) == [f"<|{code}|>"], name


def test_the_prompt_follows_the_files_and_then_the_corpus(whisper):
    ids = transformers.AutoTokenizer.from_pretrained(whisper).get_vocab()
    forced = [[1, ids["<|fr|>"]], [2, ids["<|translate|>"]]]
    assert prompt(whisper) == prompt(whisper, "klingon") == "? transcribe notimestamps"
    amend(whisper, GENERATION, forced_decoder_ids=forced)
    assert prompt(whisper) == "fr translate notimestamps"
    amend(whisper, GENERATION, language="English", task="translate")
    assert prompt(whisper) == "en translate notimestamps"
    assert prompt(whisper, "fr") == "fr translate notimestamps"

    (whisper / GENERATION).unlink()
    assert prompt(whisper) == "? transcribe notimestamps"
    amend(whisper, "config.json", forced_decoder_ids=forced)
    assert prompt(whisper) == "fr translate notimestamps"
    assert prompt(whisper, "eng") == "en transcribe notimestamps"
    with pytest.raises(fl_jax.UsageError, match="does not know the language 'de'"):
        fl_jax.load_model(whisper, language="de")


def test_an_english_only_whisper_gets_no_language_token(whisper):
    (whisper / GENERATION).write_text('{"is_multilingual": false}')
    assert prompt(whisper, "en") == "notimestamps"


@pytest.mark.parametrize("file", ["tokenizer.json", "added_tokens.json"])
def test_words_that_were_added_to_whisper_are_written(file, tmp_path):
    size = len(tiny.whisper(tmp_path, vocab_size=80).get_input_embeddings().weight)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if file == "tokenizer.json":
        tokenizer.add_tokens(["<|0.00|>", "zorvéxin"])
        tokenizer.save_pretrained(tmp_path)
        word = len(tokenizer) - 1
    else:
        amend(tmp_path, file, **{"zorvéxin": (word := size - 1)})
    pieces = model_in(tmp_path).tokenizer
    tokens = pieces.encode("take zorvéxin daily").tolist()
    assert word in tokens
    assert pieces.decode([word - 1, *tokens]) == "take zorvéxin daily"


def test_a_stored_output_that_differs_from_the_embedding_is_not_tied(tmp_path):
    oracle = tiny.whisper(tmp_path, tie_word_embeddings=False)
    amend(tmp_path, "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(
        model_in(tmp_path).init(None)["proj_out.weight"], oracle.proj_out.weight.detach()
    )
    with_tensors(
        tmp_path, **{"proj_out.weight": oracle.model.decoder.embed_tokens.weight.detach().numpy()}
    )
    assert "proj_out.weight" not in model_in(tmp_path).weight_shapes


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (GENERATION, "num_beams", 5),
        (GENERATION, "repetition_penalty", 1.2),
        (GENERATION, "bad_words_ids", [[3]]),
        (GENERATION, "language", "elvish"),
        (GENERATION, "task", "summarise"),
        ("processor_config.json", "hop_length", 320),
        ("processor_config.json", "sampling_rate", 8000),
        ("processor_config.json", "dither", 0.1),
        ("processor_config.json", "feature_extractor_type", "Wav2Vec2FeatureExtractor"),
    ],
)
def test_a_setting_that_would_change_the_words_is_refused_by_name(file, key, value, whisper):
    settings = {key: value}
    amend(whisper, file, **settings if file == GENERATION else {"feature_extractor": settings})
    with pytest.raises(fl_jax.UsageError, match=f"its `{key}`"):
        model_in(whisper)


def test_no_tensor_goes_unread_but_those_that_have_no_effect(tmp_path):
    tiny.wav2vec2(tmp_path)
    with_tensors(tmp_path, **{"quantizer.codevectors": np.ones(3, "f")})
    model_in(tmp_path)
    amend(tmp_path, "config.json", num_hidden_layers=1)
    with pytest.raises(fl_jax.UsageError, match=r"has the tensor encoder\.layers\.1\."):
        model_in(tmp_path)


@pytest.mark.parametrize(
    ("letters", "text", "expected"),
    [
        (["a", "c", "e", "l", "m", "u", "ch"], "mucha leche", "m u ch a | l e ch e"),
        (["Ο", "Δ", "Σ"], "οδος οδο", "Ο Δ Ο Σ | Ο Δ Ο"),
        (["I", "İ", "L"], "ılı il", "I L I | İ L"),
        (["e", "\u0301", "t"], "été", "e \u0301 t e \u0301"),
        (["a", "A", "b"], "ab", "a b"),
    ],
)
def test_ctc_tokens_are_strings_that_are_joined_first(letters, text, expected, tmp_path):
    tokens = ["<pad>", "<unk>", "|", "unk?", *letters]
    tiny.wav2vec2(tmp_path, tokens=tokens)
    amend(tmp_path, "tokenizer_config.json", extra_special_tokens=["unk?"])
    vocabulary = model_in(tmp_path).tokenizer
    numbers = vocabulary.encode(text).tolist()
    assert " ".join(tokens[number] for number in numbers) == expected
    assert (vocabulary.decode([1, *numbers, 3]), vocabulary.unwritable(text)) == (text, "")


def test_a_tokenizer_of_phonemes_is_refused_by_name(tmp_path):
    tiny.wav2vec2(tmp_path)
    amend(tmp_path, "tokenizer_config.json", tokenizer_class="Wav2Vec2PhonemeCTCTokenizer")
    with pytest.raises(fl_jax.UsageError, match="Wav2Vec2PhonemeCTCTokenizer"):
        fl_jax.load_model(tmp_path).transcribe(tiny.noise(900))


def test_an_export_names_no_language_model_that_it_lacks(corpus, tmp_path, caplog):
    tiny.wav2vec2(public := tmp_path / "public")
    for name in ("processor_config.json", "tokenizer_config.json"):
        amend(public, name, processor_class="Wav2Vec2ProcessorWithLM")
    tune(corpus, public, tmp_path / "run", "train=lm_head.*", "server.learning_rate=0")
    assert "comes with a language_model" in caplog.text
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    assert type(processor) is transformers.Wav2Vec2Processor
    not_covered = json.loads((tmp_path / "export" / "privacy.json").read_text())["not_covered"]
    assert "any language model that it is decoded with" in not_covered
