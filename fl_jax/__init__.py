"""Federated learning with user-level differential privacy, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_jax.cores import use_cpu_cores
    from fl_jax.data.corpus import load_corpus
    from fl_jax.data.preparing import prepare
    from fl_jax.errors import UsageError
    from fl_jax.evaluation.evaluate import compare, evaluate
    from fl_jax.evaluation.leakage.attack import attack
    from fl_jax.evaluation.loaded_model import load_model
    from fl_jax.evaluation.publishing import export
    from fl_jax.evaluation.reports.page import report
    from fl_jax.evaluation.transcription import transcribe
    from fl_jax.execution.client_store import ClientStore
    from fl_jax.federated.auditing.canaries import Audit, audit
    from fl_jax.federated.auditing.contract import check_mechanism
    from fl_jax.federated.builder import federated_averaging
    from fl_jax.federated.client import Memory
    from fl_jax.federated.cohorts.client_data import ClientData
    from fl_jax.federated.cohorts.cohort import Cohort
    from fl_jax.federated.correction import Correction
    from fl_jax.federated.diagnostics import Diagnostics
    from fl_jax.federated.held_out import Evaluation
    from fl_jax.federated.methods.scaffold import Scaffold
    from fl_jax.federated.methods.top_k import TopK
    from fl_jax.federated.metrics import RoundMetrics
    from fl_jax.federated.round import FederatedAveraging
    from fl_jax.federated.server import ServerState
    from fl_jax.privacy.accounting.accountant import Guarantee
    from fl_jax.privacy.accounting.calibration import privacy_guarantee
    from fl_jax.privacy.aggregator import Aggregator
    from fl_jax.privacy.clipping import AdaptiveClip, Clipping, GlobalClip, PerLayerClip
    from fl_jax.privacy.noise import BandedNoise, BLTNoise, GaussianNoise, SkellamNoise
    from fl_jax.privacy.plan import PrivacyPlan
    from fl_jax.privacy.sampling import CohortSampler
    from fl_jax.speech.losses import ctc_loss, transducer_loss
    from fl_jax.studies.planning.deployments import Deployments
    from fl_jax.studies.planning.plan import plan
    from fl_jax.studies.sweep import sweep
    from fl_jax.training.run import run
    from fl_jax.training.speech_clients import SpeechClients

__version__ = "0.4.0"

# Imported on first use, so that the round needs only JAX and optax, and `--help` neither.
_LAZY = {
    "AdaptiveClip": "fl_jax.privacy.clipping",
    "Aggregator": "fl_jax.privacy.aggregator",
    "Audit": "fl_jax.federated.auditing.canaries",
    "BLTNoise": "fl_jax.privacy.noise",
    "BandedNoise": "fl_jax.privacy.noise",
    "ClientData": "fl_jax.federated.cohorts.client_data",
    "ClientStore": "fl_jax.execution.client_store",
    "Clipping": "fl_jax.privacy.clipping",
    "Cohort": "fl_jax.federated.cohorts.cohort",
    "CohortSampler": "fl_jax.privacy.sampling",
    "Correction": "fl_jax.federated.correction",
    "Deployments": "fl_jax.studies.planning.deployments",
    "Diagnostics": "fl_jax.federated.diagnostics",
    "Evaluation": "fl_jax.federated.held_out",
    "FederatedAveraging": "fl_jax.federated.round",
    "GaussianNoise": "fl_jax.privacy.noise",
    "GlobalClip": "fl_jax.privacy.clipping",
    "Guarantee": "fl_jax.privacy.accounting.accountant",
    "Memory": "fl_jax.federated.client",
    "PerLayerClip": "fl_jax.privacy.clipping",
    "PrivacyPlan": "fl_jax.privacy.plan",
    "RoundMetrics": "fl_jax.federated.metrics",
    "Scaffold": "fl_jax.federated.methods.scaffold",
    "ServerState": "fl_jax.federated.server",
    "SkellamNoise": "fl_jax.privacy.noise",
    "SpeechClients": "fl_jax.training.speech_clients",
    "TopK": "fl_jax.federated.methods.top_k",
    "UsageError": "fl_jax.errors",
    "attack": "fl_jax.evaluation.leakage.attack",
    "audit": "fl_jax.federated.auditing.canaries",
    "check_mechanism": "fl_jax.federated.auditing.contract",
    "compare": "fl_jax.evaluation.evaluate",
    "ctc_loss": "fl_jax.speech.losses",
    "evaluate": "fl_jax.evaluation.evaluate",
    "export": "fl_jax.evaluation.publishing",
    "federated_averaging": "fl_jax.federated.builder",
    "load_corpus": "fl_jax.data.corpus",
    "load_model": "fl_jax.evaluation.loaded_model",
    "plan": "fl_jax.studies.planning.plan",
    "prepare": "fl_jax.data.preparing",
    "privacy_guarantee": "fl_jax.privacy.accounting.calibration",
    "report": "fl_jax.evaluation.reports.page",
    "run": "fl_jax.training.run",
    "sweep": "fl_jax.studies.sweep",
    "transducer_loss": "fl_jax.speech.losses",
    "transcribe": "fl_jax.evaluation.transcription",
    "use_cpu_cores": "fl_jax.cores",
}

__all__ = [
    "AdaptiveClip",
    "Aggregator",
    "Audit",
    "BLTNoise",
    "BandedNoise",
    "ClientData",
    "ClientStore",
    "Clipping",
    "Cohort",
    "CohortSampler",
    "Correction",
    "Deployments",
    "Diagnostics",
    "Evaluation",
    "FederatedAveraging",
    "GaussianNoise",
    "GlobalClip",
    "Guarantee",
    "Memory",
    "PerLayerClip",
    "PrivacyPlan",
    "RoundMetrics",
    "Scaffold",
    "ServerState",
    "SkellamNoise",
    "SpeechClients",
    "TopK",
    "UsageError",
    "attack",
    "audit",
    "check_mechanism",
    "compare",
    "ctc_loss",
    "evaluate",
    "export",
    "federated_averaging",
    "load_corpus",
    "load_model",
    "plan",
    "prepare",
    "privacy_guarantee",
    "report",
    "run",
    "sweep",
    "transcribe",
    "transducer_loss",
    "use_cpu_cores",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
