"""One workload in pfl-research. Its last line of output is the median seconds of a round.

`against_pfl.py` starts it, with the workload in a JSON file. pfl has no LAMB and no per-layer
clipping, so it gets Adam and global clipping. It is also spared SpecAugment. On a GPU it gets TF32,
as JAX does, and bfloat16 wherever the workload has it.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pfl import algorithm, hyperparam, privacy
from pfl.aggregate.simulate import SimulatedBackend
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn import functional

MELS, KERNEL, STRIDE = 80, 7, 3

Arrays = list[np.ndarray]


class CtcNetwork(nn.Module):
    """What pfl asks of a model, given a `forward` from inputs to logits."""

    def loss(self, inputs: Tensor, frames: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        """A batch is padded to its own longest utterance, and no further."""
        frames, longest = frames.long(), int(frames.max())
        log_probs = self(inputs[:, :longest], frames).log_softmax(dim=-1).transpose(0, 1)
        lengths = frames * len(log_probs) // longest, counts.long()
        total = functional.ctc_loss(log_probs, labels.long(), *lengths, reduction="sum")
        return total / len(inputs)

    def metrics(self, *batch: Tensor) -> dict[str, Any]:
        return {}


class Block(nn.Module):
    def __init__(self, work: SimpleNamespace) -> None:
        super().__init__()
        width, self.work = work.width, work
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, work.mlp, bias=False),
            nn.ReLU(),
            nn.Dropout(work.dropout),
            nn.Linear(work.mlp, width, bias=False),
        )

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        heads = self.project(x).unflatten(-1, (3 * self.work.heads, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            *heads.chunk(3, dim=1), visible, dropout_p=self.work.dropout
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Recognizer(CtcNetwork):
    """The paper's. Its positions are a fixed table."""

    def __init__(self, work: SimpleNamespace) -> None:
        super().__init__()
        self.work = work
        self.front_end = nn.Sequential(
            nn.Conv1d(MELS, 2 * work.width, KERNEL, STRIDE, padding=KERNEL // 2),
            nn.GLU(dim=1),
            nn.Dropout(work.dropout),
        )
        self.blocks = nn.ModuleList([Block(work) for _ in range(work.blocks)])
        self.head = nn.Sequential(nn.LayerNorm(work.width), nn.Linear(work.width, work.tokens))
        frequencies = torch.logspace(0, -4, work.width // 2)
        angles = torch.outer(torch.arange(1 + np.max(work.frames) // STRIDE), frequencies)
        table = torch.cat([angles.sin(), angles.cos()], dim=1)
        self.register_buffer("table", table, persistent=False)

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        self.train()
        x, visible = self.front_end(features.mT).mT, None
        x = x + self.table[: x.shape[1]]
        if frames.min() < frames.max():
            first_frames = STRIDE * torch.arange(x.shape[1], device=x.device)
            visible = (first_frames < frames[:, None])[:, None, None]
        for block, draw in zip(self.blocks, torch.rand(len(self.blocks)).tolist(), strict=True):
            if draw >= self.work.layer_drop:
                x = block(x, visible)
        return self.head(x)


class Wav2Vec2(CtcNetwork):
    """With the head, and the blocks' norms and biases, left to train."""

    def __init__(self, work: SimpleNamespace) -> None:
        from transformers import AutoModelForCTC

        super().__init__()
        self.network = AutoModelForCTC.from_pretrained(work.checkpoint).requires_grad_(False)
        self.network.freeze_feature_encoder()
        self.network.lm_head.requires_grad_(True)
        for tensor in self.network.wav2vec2.encoder.layers.parameters():
            tensor.requires_grad_(tensor.dim() == 1)

    def forward(self, audio: Tensor, frames: Tensor) -> Tensor:
        return self.network.eval()(audio).logits


class Parakeet(CtcNetwork):
    """With the bias of each block's last norm left to train."""

    def __init__(self, work: SimpleNamespace) -> None:
        from transformers import ParakeetForCTC

        super().__init__()
        self.network = ParakeetForCTC.from_pretrained(work.checkpoint, dtype=torch.float32)
        for name, tensor in self.network.named_parameters():
            tensor.requires_grad_(name.endswith("norm_out.bias"))
        for module in self.network.modules():
            if isinstance(module, nn.Linear | nn.Conv1d):  # Once, and not in every step.
                module.to(getattr(torch, work.dtype))

    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        return self.network.eval()(features).logits.float()


PRETRAINED = {"pretrained": Wav2Vec2, "parakeet": Parakeet}


class Classifier(nn.Sequential):
    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.train()(inputs), labels.long())

    def metrics(self, *batch: Tensor) -> dict[str, Any]:
        return {}


def cnn(classes: int) -> Classifier:
    return Classifier(
        nn.Conv2d(3, 32, kernel_size=3),
        nn.ReLU(),
        nn.Conv2d(32, 64, kernel_size=3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * 14 * 14, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )


def mlp(classes: int) -> Classifier:
    return Classifier(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, classes))


CLASSIFIERS = {"cnn": cnn, "fedsgd": mlp}


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def after_central_iteration(self, *arguments: Any, **keywords: Any) -> tuple[bool, Metrics]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.round_ends.append(time.perf_counter())
        return False, Metrics()


def random_examples(work: SimpleNamespace) -> list[Arrays]:
    """`work.examples` has each client's number. PyTorch takes an image's channels first."""
    rng, shape = np.random.default_rng(0), (work.shape[-1], *work.shape[:-1])
    return [
        [rng.random((count, *shape), np.float32), rng.integers(work.classes, size=count)]
        for count in work.examples
    ]


def random_speech(work: SimpleNamespace) -> list[Arrays]:
    """`work.frames` and `work.labels` are lengths, for each client and utterance."""
    rng, frames, counts = np.random.default_rng(0), np.array(work.frames), np.array(work.labels)
    clip = (frames.max(),) if work.name == "pretrained" else (frames.max(), MELS)
    inputs = rng.standard_normal((*frames.shape, *clip), np.float32)
    arrays = (inputs, frames, rng.integers(1, work.tokens, (*counts.shape, counts.max())), counts)
    return [[x[client] for x in arrays] for client in range(work.cohort_size)]


def network_and_clients(work: SimpleNamespace) -> tuple[nn.Module, list[Arrays]]:
    if work.name in CLASSIFIERS:
        return CLASSIFIERS[work.name](work.classes), random_examples(work)
    return PRETRAINED.get(work.name, Recognizer)(work), random_speech(work)


def seconds_per_round(work: SimpleNamespace) -> float:
    torch.manual_seed(0)
    if work.on_gpu:
        if not torch.cuda.is_available():
            sys.exit("fl-jax ran on a GPU, and this PyTorch finds none.")
        torch.set_float32_matmul_precision("high")
    half = torch.bfloat16 if work.dtype == "bfloat16" else None
    network, clients = network_and_clients(work)
    each_in_turn = get_user_sampler("minimize_reuse", list(range(work.cohort_size)))
    data = FederatedDataset(lambda client: Dataset(clients[client]), each_in_turn)
    server = torch.optim.Adam([tensor for tensor in network.parameters() if tensor.requires_grad])
    noise = privacy.GaussianMechanism(work.bound, relative_noise_stddev=work.noise_multiplier)
    on_server = privacy.CentrallyAppliedPrivacyMechanism(noise)
    stopwatch = Stopwatch()
    algorithm.FederatedAveraging().run(
        algorithm_params=algorithm.NNAlgorithmParams(
            central_num_iterations=1 + work.rounds,  # The first is not timed.
            evaluation_frequency=sys.maxsize,
            train_cohort_size=work.cohort_size,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, val_data=None, postprocessors=[on_server]),
        model=PyTorchModel(network, torch.optim.SGD, server, amp_dtype=half),
        model_train_params=hyperparam.NNTrainHyperParams(
            local_num_epochs=1,
            local_batch_size=work.batch_size,
            local_learning_rate=work.learning_rate,
            local_max_grad_norm=work.clip_norm,
        ),
        model_eval_params=hyperparam.NNEvalHyperParams(local_batch_size=work.batch_size),
        callbacks=[stopwatch],
    )
    return statistics.median(np.diff(stopwatch.round_ends).tolist())


if __name__ == "__main__":
    print(seconds_per_round(SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))))
