"""The fully convolutional network for complexes, and its loss. ``clouds.py`` describes its input and output."""

import math
from typing import Any

import numpy as np
from keras import layers, ops

from hpcvp.network.clouds import FIELDS, MAPS
from hpcvp.recipe import Network

# Residual blocks on the way down and on the way up, at the finest level and at each of the others.
_FINEST_BLOCKS, _COARSE_BLOCKS = (1, 2), (1, 1)
# An untrained network expects this many clouds in a pixel, and the usual ln b, area and companion.
_START = np.array([math.log(0.005), 0, 1.7, 0.5, -0.5], np.float32)
# What a miss of 1 in the offset (pixels), ln b, area and companion costs, beside the Poisson loss of the counts.
_COSTS = np.array([0.5, 1.5, 1.5, 0.7], np.float32)


def _convolve(x: Any, kernel: int, filters: int, **options: Any) -> Any:
    """A convolution as one matrix product, which is the form that the Muon optimizer handles."""
    padded = layers.ZeroPadding1D((kernel // 2, (kernel - 1) // 2))(x)
    shifted = [layers.Cropping1D((shift, kernel - 1 - shift))(padded) for shift in range(kernel)]
    return layers.Dense(filters, **options)(layers.Concatenate()(shifted) if kernel > 1 else x)


def _blocks(x: Any, count: int, kernel: int) -> Any:
    for _ in range(count):
        inner = _convolve(x, kernel, x.shape[-1], activation="relu")
        x = x + layers.Dense(x.shape[-1], kernel_initializer="zeros")(inner)
    return x


def unet(network: Network, pixels: Any) -> Any:
    """Maps of shape (n, pixels, MAPS, 5), for any number of pixels that each level can halve.

    The first of the five values is the logarithm of the expected number of clouds.
    """
    x, levels = pixels, list[tuple[Any, int, int]]()
    for kernel, filters in zip(network.kernels, network.filters, strict=True):
        down, up = _COARSE_BLOCKS if levels else _FINEST_BLOCKS
        x = _convolve(layers.Reshape((-1, 2 * x.shape[-1]))(x), 1 if levels else kernel, filters)
        x = _blocks(x, down, kernel)
        levels.append((x, up, kernel))
    for across, up, kernel in levels[-2::-1]:
        width = across.shape[-1]
        x = _blocks(across + layers.Reshape((-1, width))(layers.Dense(2 * width)(x)), up, kernel)
    for width in network.dense:
        x = layers.Dense(width, activation="relu")(x)
    if network.dropout:
        x = layers.Dropout(network.dropout)(x)
    x = layers.Dense(2 * MAPS * len(FIELDS), kernel_initializer="zeros", name="head")(x)
    return layers.Reshape((-1, MAPS, len(FIELDS)))(x) + _START


def map_loss(maps: Any, output: Any) -> Any:
    """Poisson loss for the number of clouds. Absolute error for the rest, so that a doubt gives no compromise."""
    count = maps[..., 0]
    counts = ops.exp(ops.minimum(output[..., 0], 3.0)) - count * output[..., 0]
    misses = count * ops.sum(_COSTS * ops.abs(maps[..., 1:] - output[..., 1:]), axis=-1)
    return ops.sum(counts + misses, axis=(1, 2))


def map_values(maps: Any, output: Any) -> tuple[Any, Any, Any]:
    """Weights, and the true and found offset, area and ln b."""
    true, found = (ops.reshape(ops.take(each, [1, 3, 2], axis=-1), (-1, 3)) for each in (maps, output))
    return ops.reshape(maps[..., 0], (-1, 1)), true, found
