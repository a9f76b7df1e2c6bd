"""Running a trained network with ONNX Runtime."""

import math
from collections.abc import Callable

import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.network.clouds import CHANNELS, Lines, encode
from hpcvp.network.inputs import Encoder, Shape
from hpcvp.physics.rebin import rebin
from hpcvp.recipe import Recipe

# Rows a run: enough for fast matrix products, few enough that the layers stay in the processor's cache.
_BATCH = 256


def _load(graph: bytes, shapes: list[Shape], name: object) -> Callable[[list[np.ndarray]], np.ndarray]:
    """A function that runs ``graph`` on inputs of these ``shapes``. ``name`` stands for it in messages."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # ranks, not threads, fill the cores
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"{name}: its graph does not load ({one_line(error)[:90]}); copy or train it again") from None
    tensors = sorted(session.get_inputs(), key=lambda tensor: -len(tensor.shape))
    if [tuple(size if isinstance(size, int) else None for size in tensor.shape[1:]) for tensor in tensors] != shapes:
        raise InputError(f"{name}: its graph does not match its recipe; copy or train it again")
    names = [tensor.name for tensor in tensors]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


class CloudFinder:
    """A network for complexes of any length."""

    def __init__(self, graph: bytes, recipe: Recipe, name: object) -> None:
        self.recipe, self._run = recipe, _load(graph, [(None, CHANNELS)], name)

    def grid(self, low: float, high: float) -> np.ndarray:
        """Velocities that the network can take, which cover this range."""
        step, unit = self.recipe.instrument.pixel_kms, 2 ** len(self.recipe.network.kernels)
        length = unit * math.ceil((high - low) / step / unit)
        return (low + high) / 2 + step * (np.arange(length) - (length - 1) / 2)

    def __call__(self, lines: Lines) -> np.ndarray:
        """The maps of the absorbers in ``lines``, led by the expected number of clouds."""
        maps = self._run([encode(lines)])
        maps[..., 0] = np.exp(np.minimum(maps[..., 0], 1))
        return maps


class Predictor:
    """A network for single clouds, in doublets on any grid of velocities."""

    def __init__(self, graph: bytes, recipe: Recipe, velocity: np.ndarray, name: object) -> None:
        if recipe.network.kind == "complex":
            raise InputError(f"{name}: proposes complexes for 'hpcvp fit'; give predict a model of single clouds")
        self._velocity, self._encode = velocity, Encoder(recipe, velocity)
        self._run = _load(graph, self._encode.shapes, name)

    def shares_grid(self, velocity: np.ndarray) -> bool:
        """Whether ``velocity`` is the grid that the network was trained on."""
        return velocity.shape == self._velocity.shape and bool(np.abs(velocity - self._velocity).max() < 2e-3)

    def __call__(self, velocity: np.ndarray, flux: np.ndarray, error: np.ndarray) -> np.ndarray:
        """(n, 3, 3): the value, 16th and 84th percentile of v, log N and b. A point network's percentiles are NaN."""
        result, same = np.full((len(flux), 3, 3), np.nan), self.shares_grid(velocity)
        for start in range(0, len(flux), _BATCH):
            rows = slice(start, start + _BATCH)
            pixels = (flux[rows], error[rows]) if same else rebin(velocity, flux[rows], error[rows], self._velocity)
            output = self._run(self._encode(*(np.ascontiguousarray(array, np.float32) for array in pixels)))
            result[rows, :, : output.shape[2]] = output
        return result
