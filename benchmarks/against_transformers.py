"""Times a CTC model's forward pass in fl-jax and in transformers, in turn. See `make compare`.

Both get the same clips. transformers takes one at a time, with every core.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

SAMPLE_RATE = 16_000

Clips = list[np.ndarray]


def read_clips(data: str | None, count: int) -> Clips:
    """The first of a prepared corpus's test split, or noise with the lengths of short sentences."""
    if data is None:
        rng = np.random.default_rng(0)
        samples = rng.integers(2 * SAMPLE_RATE, 8 * SAMPLE_RATE, count)
        return [rng.normal(0, 0.1, size).astype("float32") for size in samples]
    import fl_jax

    split = fl_jax.load_corpus(data, "test")
    return [split[index].audio for index in range(min(count, len(split)))]


def ours(model: str, dtype: str) -> Callable[[Clips], object]:
    from fl_jax.evaluation.loaded_model import LoadedModel, OnDevices
    from fl_jax.execution.compile_cache import use_compile_cache
    from fl_jax.execution.placement import Placement
    from fl_jax.runs.sources.stored_model import StoredModel

    # As a run with this `model.dtype` scores it.
    content = dataclasses.replace(StoredModel(f"hf:{model}").content(), dtype=dtype)
    use_compile_cache()
    return LoadedModel(OnDevices.of(content, model, Placement.on_first(None))).transcribe


def theirs(model: str, dtype: str) -> Callable[[Clips], object]:
    import torch
    from transformers import AutoFeatureExtractor, AutoModelForCTC

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As JAX's.
    network = AutoModelForCTC.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()
    extractor = AutoFeatureExtractor.from_pretrained(model)

    @torch.inference_mode()
    def best_tokens(clips: Clips) -> object:
        rows = (extractor(x, sampling_rate=SAMPLE_RATE, return_tensors="pt") for x in clips)
        return [network(**row.to(device).to(network.dtype)).logits.argmax(-1).cpu() for row in rows]

    return best_tokens


def serve(side: str, path: str, model: str, dtype: str) -> None:
    """For each line that it reads, takes one pass and prints its seconds."""
    clips, forward = (
        list(np.load(path).values()),
        {"ours": ours, "theirs": theirs}[side](model, dtype),
    )
    for _ in sys.stdin:
        start = time.perf_counter()
        forward(clips)
        print(time.perf_counter() - start, flush=True)


def compare(
    peer_python: str, clips: Clips, turns: int, model: str, dtype: str
) -> dict[str, object]:
    """The first pass, which compiles, is reported apart."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "clips.npz"), *clips)
        server = [__file__, "--model", model, "--dtype", dtype, "--serve"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with (
            subprocess.Popen([sys.executable, *server, "ours", path], **pipes) as own,
            subprocess.Popen([peer_python, *server, "theirs", path], **pipes) as peer,
        ):
            seconds = [(one_pass(own), one_pass(peer)) for _ in range(1 + turns)]
    own_seconds, peer_seconds = zip(*seconds[1:], strict=True)
    return {
        "workload": "forward",
        "model": model,
        "dtype": dtype,
        "ratio": statistics.median(peer_seconds) / statistics.median(own_seconds),
        "audio_seconds": sum(map(len, clips)) / SAMPLE_RATE,
        "fl_jax_seconds": own_seconds,
        "transformers_seconds": peer_seconds,
        "first_pass_seconds": seconds[0],
    }


def one_pass(server: subprocess.Popen) -> float:
    print(file=server.stdin)
    return float(server.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has transformers")
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b", help="its name on the hub")
    parser.add_argument("--data", help="a prepared corpus; by default noise of 2 to 8 s")
    parser.add_argument("--clips", type=int, default=48)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve, arguments.model, arguments.dtype)
    else:
        clips = read_clips(arguments.data, arguments.clips)
        settings = (arguments.turns, arguments.model, arguments.dtype)
        print(json.dumps(compare(arguments.peer_python, clips, *settings)))


if __name__ == "__main__":
    main()
