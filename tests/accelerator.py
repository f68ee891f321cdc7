"""Takes a GPU's branches on the CPU."""

import contextlib
from unittest import mock

import jax

from fl_jax.data.waves.jobs import Chunking
from fl_jax.execution.programs import forget_programs

_attend = jax.nn.dot_product_attention


@contextlib.contextmanager
def as_on_a_gpu():
    """JAX's reference stands in for cuDNN's kernel. Only what is traced anew is affected."""
    with (
        mock.patch("fl_jax.performance._traced_platform", return_value="gpu"),
        mock.patch("jax.nn.dot_product_attention", side_effect=_reference) as kernel,
    ):
        forget_programs()
        try:
            yield kernel
        finally:
            forget_programs()


def packed_rows():
    """Each client trains alone and a step is one batch, as for a large model on an accelerator."""
    return mock.patch("fl_jax.config.parts.feeding._chunking", return_value=Chunking())


def _reference(*arguments, implementation, **options):
    return _attend(*arguments, **options)
