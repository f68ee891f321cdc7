import jax
import numpy as np

from fl_jax.speech.batch import Batch, Shape
from fl_jax.speech.features.front_end import position_count
from tests.speech.rows import fill


def batch_of(model, clips, targets=None, more_positions=0, more_rows=0):
    """A clip to a row."""
    front_end, targets = model.front_end, targets or [[]] * len(clips)
    features = [front_end(clip) for clip in clips]
    positions = position_count(max(map(len, features)), front_end.stride) + more_positions
    shape = Shape(len(clips) + more_rows, positions, 1, max(map(len, targets)) + 2)
    batch = Batch.of_rows([], [], shape, front_end)
    for row, (own, labels) in enumerate(zip(features, targets, strict=True)):
        fill(batch, row, [(own, np.array(labels, np.int32), row)], front_end)
    return batch


def loss_and_gradient(model, batch):
    function = jax.jit(jax.value_and_grad(model.loss, has_aux=True))
    (loss, _), gradient = function(model.init(None), batch, None)
    return loss, gradient
