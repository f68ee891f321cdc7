"""What a transducer has above its encoder: an LSTM over the labels so far, and the joint."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fl_jax.models.pretrained.layers import Config, Linear, Table, activation, weight

# Each layer's output and cell.
LstmState = list[tuple[Float[Array, "rows width"], Float[Array, "rows width"]]]

_GATES = 4


class Predictor(nnx.Module):
    def __init__(self, config: Config) -> None:
        width = config["decoder_hidden_size"]
        self.embedding = Table(config["vocab_size"], width)
        self.lstm = Lstm(width, config["num_decoder_layers"])
        self.decoder_projector = Linear(width, width)

    def __call__(
        self, tokens: Int[Array, "rows length"], state: LstmState | None = None
    ) -> tuple[Float[Array, "rows length width"], LstmState]:
        x, state = self.lstm(self.embedding.weight[...][tokens], state)
        return self.decoder_projector(x), state


class Lstm(nnx.Module):
    """In float32 whatever the model's type, since its errors would add up over the labels."""

    def __init__(self, width: int, depth: int) -> None:
        self.depth = depth
        for layer in range(depth):
            for side in ("ih", "hh"):
                setattr(self, f"weight_{side}_l{layer}", weight(_GATES * width, width))
                setattr(self, f"bias_{side}_l{layer}", weight(_GATES * width))

    def __call__(self, x: Array, state: LstmState | None) -> tuple[Array, LstmState]:
        after, zeros = [], jnp.zeros_like(x[:, 0])
        for layer in range(self.depth):
            last, x = self._through(layer, x, state[layer] if state else (zeros, zeros))
            after.append(last)
        return x, after

    def _through(
        self, layer: int, x: Array, first: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        def affine(side: str, x: Array) -> Array:
            matrix, bias = (getattr(self, f"{n}_{side}_l{layer}")[...] for n in ("weight", "bias"))
            return jnp.inner(x, matrix) + jax.lax.broadcast_to_rank(bias, x.ndim)

        def step(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], Array]:
            output, cell = state
            admit, keep, new, show = jnp.split(given + affine("hh", output), _GATES, axis=-1)
            cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
            output = jax.nn.sigmoid(show) * jnp.tanh(cell)
            return (output, cell), output

        last, outputs = jax.lax.scan(step, first, affine("ih", x).swapaxes(0, 1))
        return last, outputs.swapaxes(0, 1)


class Joint(nnx.Module):
    """Its logits are those of the tokens, and then of any durations."""

    def __init__(self, config: Config) -> None:
        outputs = config["vocab_size"] + len(config["durations"])
        self.head = Linear(config["decoder_hidden_size"], outputs)
        self.activation = activation(config["hidden_act"])

    def __call__(self, heard: Array, said: Array) -> Array:
        logits = self.head(self.activation((heard + said).astype(heard.dtype)))
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
