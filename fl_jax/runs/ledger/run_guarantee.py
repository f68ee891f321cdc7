"""What a ledger answers: a guarantee, or why there is none."""

import dataclasses
from typing import Any

from fl_jax.privacy.accounting.accountant import Guarantee
from fl_jax.privacy.accounting.caveats import Reason
from fl_jax.privacy.accounting.mechanism import PrivacyParameters, adjacency


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunGuarantee(Guarantee):
    """`secret_seed` says whether it holds against someone who knows the settings."""

    scope: tuple[str, ...]
    secret_seed: bool | None

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"scope": list(map(str, self.scope))}
        if not self.scope:
            del fields["scope"]
        return fields


@dataclasses.dataclass(frozen=True)
class NoGuarantee:
    """`particulars` are said in place of the reason's own words, and may name a folder."""

    parameters: PrivacyParameters
    reason: Reason
    particulars: str | None = None
    epsilon: None = None

    def __str__(self) -> str:
        return str(self.particulars or self.reason)

    def to_json(self) -> dict[str, Any]:
        """The keys of a guarantee, with those that describe the mechanism filled in."""
        parameters = self.parameters
        neighbours = adjacency(parameters.sampling, parameters.separation)
        return dict.fromkeys(field.name for field in dataclasses.fields(Guarantee)) | {
            "noise_multiplier": parameters.noise_multiplier,
            "sigma": parameters.sigma,
            "sampling": parameters.sampling,
            "adjacency": with_public_population(neighbours),
            "noise": parameters.correlation.kind,
            "separation": parameters.separation,
            "reason": str(self),
        }


def with_public_population(adjacency: str) -> str:
    """A run states its number of speakers and samples by it, so a removal would show in that."""
    return "zero-out" if adjacency == "add-remove" else adjacency
