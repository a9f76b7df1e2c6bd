"""The Keras networks and their losses. Those for one cloud give (n, 3, k) for v, log N and b in physical units.

The paper's network has k = 1, a point. The compact one has k = 3: the mean, and the 16th and 84th percentiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from hpcvp.network.inputs import Shape
from hpcvp.recipe import Network
from hpcvp.training.unet import map_loss, map_values, unet

_QUANTILES = np.array([0.158655, 0.841345], np.float32)
# Widths of intervals are exp(output) times this share of a label's spread, which is about where they end up.
_TYPICAL_WIDTH = 0.1


class Design(NamedTuple):
    """A model, with two functions of the labels and its output.

    ``loss`` gives a value for each doublet, and ``values`` gives weights (m, 1), and the true and found values (m, 3).
    """

    model: Any
    loss: Callable[[Any, Any], Any]
    values: Callable[[Any, Any], tuple[Any, Any, Any]]


def build_network(network: Network, shapes: list[Shape], sample: np.ndarray) -> Design:
    """A new model for inputs of these ``shapes``. A single cloud's labels are standardised like those in ``sample``."""
    inputs = [keras.Input(shape, name=f"input_{number}") for number, shape in enumerate(shapes)]
    if network.kind == "complex":
        return Design(keras.Model(inputs, unet(network, *inputs)), map_loss, map_values)
    body, loss = (_paper, _point_loss) if network.kind == "paper" else (_compact, _distribution_loss)
    mean = sample.mean(axis=0)[:, None].astype(np.float32)
    spread = np.where(sample.std(axis=0) > 0, sample.std(axis=0), 1)[:, None].astype(np.float32)
    return Design(
        keras.Model(inputs, body(network, *inputs) * spread + mean),
        lambda labels, output: loss((labels[..., None] - mean) / spread, (output - mean) / spread),
        lambda labels, output: (ops.ones_like(labels[:, :1]), labels, output[..., 0]),
    )


def _paper(network: Network, flux: Any) -> Any:
    """Table 1 of Stemock et al."""
    x = flux
    for kernel, filters in zip(network.kernels, network.filters, strict=True):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(filters, kernel, padding="same")(x)))
    x = layers.Flatten()(layers.MaxPooling1D()(x))
    for number, width in enumerate(network.dense, 1):
        if number == len(network.dense):
            x = layers.Dropout(network.dropout)(x)
        x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(width)(x)))
    return layers.Reshape((3, 1))(layers.Dense(3, name="head")(x))


def _compact(network: Network, pixels: Any, scalars: Any) -> Any:
    x = pixels
    for kernel, filters in zip(network.kernels, network.filters, strict=True):
        # A convolution whose stride is its kernel is one matrix product, and runs several times faster so.
        x = layers.Dense(filters, activation="silu")(layers.Reshape((-1, kernel * x.shape[-1]))(x))
    x = layers.Flatten()(x)
    for width in network.dense:
        x = layers.Dense(width, activation="silu")(layers.Concatenate()([x, scalars]))
    if network.dropout:
        x = layers.Dropout(network.dropout)(x)
    head = layers.Dense(9, kernel_initializer="zeros", name="head")(layers.Concatenate()([x, scalars]))
    head = layers.Reshape((3, 3))(head)
    mean, widths = head[..., :1], _TYPICAL_WIDTH * ops.exp(ops.clip(head[..., 1:], -7, 4))
    return ops.concatenate([mean, mean + widths * np.array([-1, 1], np.float32)], axis=-1)


def _point_loss(labels: Any, output: Any) -> Any:
    return ops.mean(ops.square(labels - output), axis=(1, 2))


def _distribution_loss(labels: Any, output: Any) -> Any:
    """Squared error for the mean, and the pinball loss for the percentiles.

    Each is divided by the interval's width. That weight depends on the pixels alone, so the
    optimum is still the posterior's mean and percentiles, but sharp doublets are not drowned by vague ones.
    """
    mean = output[..., :1]
    width = ops.stop_gradient(output[..., 2:] - output[..., 1:2]) / 2
    weight = 1 / (_TYPICAL_WIDTH * width)
    miss = labels - (output[..., 1:] - mean + ops.stop_gradient(mean))
    pinball = ops.maximum(_QUANTILES * miss, (_QUANTILES - 1) * miss) / width
    gradient_loss = ops.mean(weight * ops.square(labels - mean) + 2 * pinball, axis=(1, 2))
    # That weighting moves as the network learns, so what is reported is a fixed score: the Gaussian −ln L.
    score = ops.mean(ops.log(width) + 0.5 * ops.square((labels - mean) / width), axis=(1, 2))
    return gradient_loss + ops.stop_gradient(score - gradient_loss)
