"""The recogniser's settings, and its named sizes."""

import dataclasses
from typing import Literal, NamedTuple

from fl_jax.checks import require_choice, require_count, require_fraction
from fl_jax.models import fused_attention


class Size(NamedTuple):
    blocks: int
    width: int
    mlp: int


SIZES = {
    "tiny": Size(2, 64, 256),
    "small": Size(4, 96, 384),
    "medium": Size(12, 192, 768),
    # The paper's five.
    "narrow": Size(36, 512, 2048),
    "shallow": Size(16, 768, 3072),
    "baseline": Size(36, 768, 3072),
    "wide": Size(36, 1024, 4096),
    "deep": Size(72, 768, 3072),
}
LARGEST = Size(blocks=1000, width=2**15, mlp=2**17)
# One host's devices hold the model several times over, and a larger one would fit few hosts.
MOST_PARAMETERS = 10**10


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A preset, of which `blocks`, `width` and `mlp` override their own part."""

    preset: str = "tiny"
    blocks: int | None = None
    width: int | None = None
    mlp: int | None = None
    heads: int = 4
    layer_norm: Literal["pre", "post"] = "pre"
    positions: Literal["cape", "sinusoidal"] = "cape"
    dropout: float = 0.3
    layer_drop: float = 0.3
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False
    attention: Literal["plain", "cudnn"] = "plain"

    def __post_init__(self) -> None:
        require_choice("preset", self.preset, SIZES)
        for name, count in self.size._asdict().items():
            require_count(name, count, most=getattr(LARGEST, name))
        require_count("heads", self.heads)
        blocks, width, mlp = self.size
        if (parameters := blocks * (4 * width**2 + 2 * width * mlp)) > MOST_PARAMETERS:
            raise ValueError(
                f"blocks, model.width and model.mlp give {parameters:,} parameters, and the limit "
                f"is {MOST_PARAMETERS:,}"
            )
        if self.size.width % self.heads or self.size.width % 2:
            raise ValueError(
                f"width must be even and a multiple of heads ({self.heads}); got {self.size.width}"
            )
        if self.attention == "cudnn":
            fused_attention.require_usable(self.dtype, self.size.width // self.heads)
        require_fraction("dropout", self.dropout)
        require_fraction("layer_drop", self.layer_drop)

    @property
    def size(self) -> Size:
        preset = SIZES[self.preset]
        width = preset.width if self.width is None else self.width
        return Size(
            preset.blocks if self.blocks is None else self.blocks,
            width,
            width * preset.mlp // preset.width if self.mlp is None else self.mlp,
        )
