import numpy as np
import pytest
import soundfile

from fl_jax.data_prep.audio import decode_flac, encode_flac, read_audio, to_pcm
from fl_jax.data_prep.errors import CorpusError


def tone(hz, rate):
    return 0.4 * np.sin(2 * np.pi * hz * np.arange(rate // 2) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 1e-3), ("flac", 1e-3), ("ogg", 0.05)])
def test_stereo_at_any_rate_becomes_the_mean_at_16_khz(tmp_path, rate, suffix, tolerance):
    path = tmp_path / f"clip.{suffix}"
    soundfile.write(path, np.stack([tone(440, rate), tone(700, rate)], axis=1), rate)
    audio = read_audio(path)
    expected = (tone(440, 16000) + tone(700, 16000)) / 2
    assert (audio.dtype, audio.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(audio[400:-400], expected[400:-400], atol=tolerance)


def test_frequencies_above_8_khz_do_not_alias(tmp_path):
    soundfile.write(tmp_path / "clip.wav", tone(11000, 48000), 48000)
    assert np.abs(read_audio(tmp_path / "clip.wav")[400:-400]).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "write", "reason"),
    [
        ("a.wav", lambda path: None, "no such file"),
        ("a.wav", lambda path: path.touch(), "not readable"),
        ("a.wav", lambda path: path.write_text("words " * 99), "not readable"),
        ("a.raw", lambda path: path.write_bytes(bytes(99)), "sample rate"),
        ("a.wav", lambda path: soundfile.write(path, np.zeros(0), 44100), "no samples"),
        ("a.wav", lambda path: soundfile.write(path, [0, np.nan], 16000, "FLOAT"), "NaN"),
    ],
)
def test_an_unusable_file_is_named_with_the_reason(tmp_path, name, write, reason):
    write(tmp_path / name)
    with pytest.raises(CorpusError, match=f"{name}: .*{reason}"):
        read_audio(tmp_path / name)


def test_every_16_bit_value_survives_storage():
    waveform = np.arange(-(2**15), 2**15, dtype=np.float32) / 2**15
    np.testing.assert_array_equal(decode_flac(encode_flac(to_pcm(waveform))), waveform, strict=True)


def test_overshoot_clips_instead_of_wrapping():
    assert to_pcm(np.float32([1.0, 1.5, -1.5])).tolist() == [32767, 32767, -32768]
