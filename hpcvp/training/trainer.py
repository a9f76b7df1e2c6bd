"""One network in training. Import this only after ``runtime.start_tensorflow``."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hpcvp.network.inputs import Shape
from hpcvp.recipe import Recipe, Training
from hpcvp.training.architectures import build_network
from hpcvp.training.runtime import Averager, quiet

#: The network's inputs, and the labels.
Batch = tuple[list[np.ndarray], np.ndarray]
_WARM_UP_SHARE = 0.02
_ANY_LENGTH = 8192


def _optimizer(training: Training, steps: int) -> Any:
    rate: Any = training.learning_rate
    if training.schedule == "cosine":
        warm_up = math.ceil(_WARM_UP_SHARE * steps)
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, max(1, steps - warm_up), warmup_target=rate, warmup_steps=warm_up
        )
    if training.optimizer == "muon":
        return keras.optimizers.Muon(
            rate, exclude_layers=["head"], ns_steps=3, weight_decay=0.02, adam_weight_decay=None, global_clipnorm=10.0
        )
    return (
        keras.optimizers.Adam(rate, global_clipnorm=10.0)
        if training.optimizer == "adam"
        else keras.optimizers.RMSprop(rate)
    )


class Trainer:
    """A model and its optimizer, kept identical on the ranks of ``averager``. ``steps`` is the whole run's."""

    def __init__(self, recipe: Recipe, shapes: list[Shape], labels: np.ndarray, steps: int, averager: Averager) -> None:
        keras.backend.clear_session()
        keras.utils.set_random_seed(recipe.training.seed)
        self.model, loss, values = build_network(recipe.network, shapes, labels)
        self._averager, self._optimizer = averager, _optimizer(recipe.training, steps)
        model, variables = self.model, self.model.trainable_variables
        self._optimizer.build(variables)
        averager.broadcast(variables)
        sizes = [math.prod(variable.shape) for variable in variables]

        def gradients(inputs: Any, truth: Any) -> Any:
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(loss(truth, model(inputs, training=True)))
            return value, tape.gradient(value, variables)

        def step(inputs: Any, truth: Any) -> Any:
            value, parts = gradients(inputs, truth)
            if averager.is_shared:  # as one tensor, since Horovod's cost is per tensor and not per byte
                flat = averager.mean(tf.concat([tf.reshape(part, [-1]) for part in parts], 0))
                parts = [
                    tf.reshape(part, like.shape) for part, like in zip(tf.split(flat, sizes), variables, strict=True)
                ]
            self._optimizer.apply(parts, variables)
            return value

        def score(inputs: Any, truth: Any) -> Any:
            output = model(inputs, training=False)
            return loss(truth, output), *values(truth, output)

        self._step = tf.function(step, autograph=False)
        self._score = tf.function(score, autograph=False, reduce_retracing=True)

    def train(self, batches: Iterable[Batch], advance: Callable[[int], None]) -> float:
        """Take one step a batch, and return this rank's mean loss. Collective."""
        losses = []
        for inputs, truth in batches:
            losses.append(float(self._step(inputs, truth)))
            advance(1)
        self._averager.agree(self.model.non_trainable_variables)  # batch normalisation's running statistics
        return float(np.mean(losses))

    def sums(self, batches: Iterable[Batch]) -> np.ndarray:
        """Rows of the doublets, their summed loss, and Σw, Σwy, Σwy² and Σw(prediction − y)² for each label y."""
        sums = np.zeros((6, 3))
        for inputs, truth in batches:
            losses, w, y, found = (tensor.numpy().astype(float) for tensor in self._score(inputs, truth))
            sums[:2] += [[len(losses)], [losses.sum()]]
            for row, terms in enumerate((w, w * y, w * y**2, w * (found - y) ** 2), 2):
                sums[row] += terms.sum(axis=0)
        return sums

    @property
    def state(self) -> list[np.ndarray]:
        """Everything that a checkpoint must hold."""
        return [variable.numpy() for variable in self.model.variables + self._optimizer.variables]

    def resume(self, values: list[np.ndarray], step: int) -> None:
        """Take up a saved ``state``, at ``step`` of this run's schedule: the number of ranks may have changed."""
        for variable, value in zip(self.model.variables + self._optimizer.variables, values, strict=True):
            variable.assign(value)
        self._optimizer.iterations.assign(step)

    def export(self) -> bytes:
        """The network as an ONNX graph."""
        with tempfile.TemporaryDirectory() as folder, quiet(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            inputs = [tf.TensorSpec(tensor.shape, name=tensor.name) for tensor in self.model.inputs]
            self.model(
                [np.zeros([size or _ANY_LENGTH for size in (1, *each.shape[1:])], np.float32) for each in inputs]
            )
            signature = [inputs if len(inputs) > 1 else inputs[0]]
            self.model.export(f"{folder}/graph.onnx", format="onnx", verbose=False, input_signature=signature)
            return Path(folder, "graph.onnx").read_bytes()
