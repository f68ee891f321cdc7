import numpy as np
import pytest
import soundfile

from fl_jax.data_prep.audio.stored import decode_flac, encode_flac, to_pcm
from fl_jax.data_prep.errors import CorpusError
from fl_jax.evaluation.transcription import read_file
from tests.data_prep.recordings import chirp, encode, pitch, tone


def read_audio(path):
    if isinstance(found := read_file(path), CorpusError):
        raise found
    return found


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 1e-3), ("flac", 1e-3), ("ogg", 0.05)])
def test_stereo_at_any_rate_becomes_the_mean_at_16_khz(tmp_path, rate, suffix, tolerance):
    path = tmp_path / f"clip.{suffix}"
    soundfile.write(path, np.stack([tone(440, rate, 3), tone(700, rate, 3)], axis=1), rate)
    audio = read_audio(path)
    expected = (tone(440, seconds=3) + tone(700, seconds=3)) / 2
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
        ("a.wav", lambda path: path.write_text("ffconcat version 1.0\nfile b.wav"), "not readable"),
        ("a.wav", lambda path: soundfile.write(path, tone(440), 16000, endian="BIG"), "big-endian"),
        ("a.raw", lambda path: path.write_bytes(bytes(99)), "not readable"),
        ("a.wav", lambda path: soundfile.write(path, np.zeros(0), 44100), "no samples"),
        ("a.wav", lambda path: soundfile.write(path, [0, np.nan], 16000, "FLOAT"), "NaN"),
    ],
)
def test_an_unusable_file_is_named_with_the_reason(tmp_path, name, write, reason):
    write(tmp_path / name)
    with pytest.raises(CorpusError, match=f"{name}: .*{reason}"):
        read_audio(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.mp3", "libmp3lame")]
)
def test_what_phones_and_browsers_record(tmp_path, name, codec):
    encode(tmp_path / name, codec, tone(440, 48000, 2), 48000)
    audio = read_audio((tmp_path / name).rename(tmp_path / "misnamed: ü.wav"))
    assert (len(audio), pitch(audio)) == pytest.approx((32000, 440), rel=0.02)


@pytest.mark.parametrize(
    ("kind", "subtype", "tolerance"),
    [
        ("NIST", "PCM_16", 1e-4),
        ("NIST", "ULAW", 0.02),
        ("WAV", "PCM_U8", 0.01),
        ("WAV", "PCM_24", 1e-6),
        ("WAV", "PCM_32", 1e-6),
        ("WAV", "DOUBLE", 1e-6),
        ("FLAC", "PCM_24", 1e-6),
    ],
)
def test_every_kind_of_sample_keeps_its_level(tmp_path, kind, subtype, tolerance):
    soundfile.write(tmp_path / "a", tone(440), 16000, subtype, format=kind)
    np.testing.assert_allclose(read_audio(tmp_path / "a"), tone(440), atol=tolerance)


def test_an_mp3_whose_start_belies_its_length_is_whole(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.2, 16000)
    path, sound = tmp_path / "a.mp3", np.concatenate([noise, tone(200, seconds=5)])
    soundfile.write(path, sound, 16000, bitrate_mode="VARIABLE", compression_level=0)
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1))
    assert len(read_audio(path)) == pytest.approx(len(sound), abs=3000)


@pytest.mark.parametrize("stated", [0, 2000, 2**31 - 1, 2**32 - 1])
def test_a_wav_is_whole_whatever_its_header_says(tmp_path, stated):
    soundfile.write(path := tmp_path / "a.wav", tone(440), 16000)
    wav = path.read_bytes()
    path.write_bytes(wav[:40] + stated.to_bytes(4, "little") + wav[44:])
    np.testing.assert_allclose(read_audio(path), tone(440), atol=1e-4)


def test_tags_after_a_wavs_samples_are_not_sound(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(440), 16000)
    path.write_bytes(path.read_bytes() + b"LIST\x0e\0\0\0INFOIART\2\0\0\0\xe9\0")  # Latin-1
    assert len(read_audio(path)) == 8000


@pytest.mark.parametrize(
    ("samples", "rate", "peak", "note"),
    [
        (np.stack([tone(440), -tone(440)], axis=1), 16000, 0.4, "channels cancel"),
        (32768 * tone(440), 16000, 1, "turned down"),
        (1e-5 * tone(440), 16000, 0.25, "turned up"),
        (tone(11000, 48000) + tone(440, 48000) / 4, 48000, 0.1, "above 8 kHz"),
    ],
)
def test_no_step_damages_a_clip_without_a_word(tmp_path, caplog, samples, rate, peak, note):
    soundfile.write(tmp_path / "a.wav", samples, rate, "FLOAT")
    stored = to_pcm(read_audio(tmp_path / "a.wav")) / 2**15
    np.testing.assert_allclose(stored[400:-400], peak / 0.4 * tone(440)[400:-400], atol=1e-3)
    assert note in caplog.text


def test_every_16_bit_value_survives_storage():
    waveform = np.arange(-(2**15), 2**15, dtype=np.float32) / 2**15
    np.testing.assert_array_equal(decode_flac(encode_flac(to_pcm(waveform))), waveform, strict=True)


def test_overshoot_clips_instead_of_wrapping():
    assert to_pcm(np.float32([1.0, 1.5, -1.5])).tolist() == [32767, 32767, -32768]


def test_a_hole_in_a_file_never_passes_in_silence(tmp_path, caplog):
    for name in ("a.flac", "a.ogg"):
        soundfile.write(tmp_path / name, chirp(10), 16000)
        whole = (tmp_path / name).read_bytes()
        hole = len(whole) * 2 // 3
        (tmp_path / name).write_bytes(whole[:hole] + bytes(50) + whole[hole + 50 :])
    with pytest.raises(CorpusError, match="damaged"):
        read_audio(tmp_path / "a.flac")
    read_audio(tmp_path / "a.ogg")
    assert "shorter than its header says" in caplog.text


@pytest.mark.parametrize("sizes", [[21], [300, 2**21 + 5]])
def test_a_wav_behind_id3_tags_is_the_same_wav(tmp_path, write_wav, caplog, sizes):
    path = tmp_path / "a,b:c.wav"
    expected = write_wav(path)
    tags = (
        b"ID3\3\0\0" + bytes(size // 128**k % 128 for k in (3, 2, 1, 0)) + bytes(size)
        for size in sizes
    )
    path.write_bytes(b"".join(tags) + path.read_bytes())
    np.testing.assert_array_equal(read_audio(path), expected)
    assert not caplog.text
