"""Against transformers, with public weights and real speech."""

import functools
import io
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile
import soxr

import fl_jax
from tests.pretrained.batches import batch_of
from tests.pretrained.tiny import heard_by, inputs, noise, torch, transformers

ARCHIVE = Path(__file__).parents[3] / "shared" / "corpora" / "librispeech.tar.xz"


@functools.cache
def real_clips():
    """Three of different lengths."""
    if not ARCHIVE.exists():
        pytest.skip("needs the excerpt of LibriSpeech")
    clips = []
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.name.endswith((".opus", ".ogg")) and member.size < 12_000:
                audio, rate = soundfile.read(io.BytesIO(archive.extractfile(member).read()))
                clips.append(soxr.resample(audio, rate, 16_000).astype(np.float32))
            if len(clips) == 3:
                return clips
    raise AssertionError("the excerpt has changed")


def downloaded(name):
    try:
        return fl_jax.load_model(f"hf:{name}")
    except fl_jax.UsageError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("clips", [real_clips, lambda: noise(16_000, 400)], ids=["speech", "noise"])
@pytest.mark.download
def test_wav2vec2_has_transformers_logits_alone_and_batched(clips):
    name, clips = "facebook/wav2vec2-base-960h", clips()
    loaded, oracle = downloaded(name), transformers.AutoModelForCTC.from_pretrained(name)
    decoder, params = loaded._decoder, loaded._params
    batch = batch_of(decoder.model, clips, more_positions=3)
    batched = jax.jit(decoder.model.logits)(jax.device_get(params), batch)
    for clip, row in zip(clips, batched, strict=True):
        with torch.no_grad():
            expected = oracle(heard_by(name, clip)).logits[0]
        np.testing.assert_allclose(row[: len(expected)], expected, atol=0.01)
    np.testing.assert_allclose(loaded.logits(clips[-1]), expected, atol=0.01)


@pytest.mark.parametrize("name", ["nvidia/parakeet-ctc-0.6b", "nvidia/parakeet-tdt-0.6b-v3"])
@pytest.mark.download
def test_parakeet_has_transformers_logits_and_transcripts_alone_and_batched(name):
    clips, is_ctc = real_clips(), "ctc" in name
    loaded, processor = downloaded(name), transformers.AutoProcessor.from_pretrained(name)
    family = transformers.ParakeetForCTC if is_ctc else transformers.ParakeetForTDT
    oracle = family.from_pretrained(name, dtype=torch.float32)
    tokens = (oracle.generate(**inputs(name, x), return_dict_in_generate=True) for x in clips)
    outputs = list(tokens)
    expected = [processor.decode(x.sequences[0], skip_special_tokens=True).strip() for x in outputs]
    assert all(len(text.split()) > 1 for text in expected)
    assert (loaded.transcribe(clips), loaded.transcribe(clips[:1])) == (expected, expected[:1])
    if is_ctc:
        model, params = loaded._decoder.model, jax.device_get(loaded._params)
        batched = jax.jit(model.logits)(params, batch_of(model, clips, more_positions=3))
        for clip, row, output in zip(clips, batched, outputs, strict=True):
            alone = loaded.logits(clip)
            for found in (alone, row[: len(alone)]):
                np.testing.assert_allclose(found, output.logits[0, : len(alone)], atol=0.01)


def test_whisper_has_transformers_transcripts_alone_and_batched():
    name, clips = "openai/whisper-tiny", real_clips()
    loaded = downloaded(name)
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = [oracle.generate(heard_by(name, clip))[0] for clip in clips]
    expected = [tokenizer.decode(row, skip_special_tokens=True).strip() for row in tokens]
    assert loaded.transcribe(clips) == expected
    assert loaded.transcribe(clips[:1]) == expected[:1]
    assert all(len(text.split()) > 1 for text in expected)


def test_whisper_hears_nothing_in_silence_or_in_a_rooms_noise():
    (speech, *_), rng = real_clips(), np.random.default_rng(0)
    quiet = [np.zeros(32_000, "f"), rng.normal(0, 1e-3, 32_000).astype("f")]
    heard = downloaded("openai/whisper-tiny").transcribe([*quiet, speech / 100])
    assert heard[:2] == ["", ""]
    assert len(heard[2].split()) > 1
