"""Sounds whose samples are known, and files in formats that only FFmpeg writes."""

import av
import numpy as np


def tone(hz, rate=16000, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * hz * np.arange(int(rate * seconds)) / rate)


def chirp(seconds, rate=16000):
    """No two stretches of it are alike."""
    return 0.4 * np.sin(2 * np.pi * 100 * (np.arange(int(rate * seconds)) / rate) ** 2)


def pitch(waveform):
    return np.abs(np.fft.rfft(waveform)).argmax() * 16000 / len(waveform)


def encode(path, codec, waveform, rate, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32([waveform]), format="fltp", layout="mono")
        frame.sample_rate = rate
        for packet in [*stream.encode(frame), *stream.encode()]:
            container.mux(packet)
