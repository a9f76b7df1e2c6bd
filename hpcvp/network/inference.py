"""Running a trained network with ONNX Runtime."""

import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.network.inputs import Encoder
from hpcvp.physics.rebin import rebin
from hpcvp.recipe import Recipe

# Rows a run: enough for fast matrix products, few enough that the layers stay in the processor's cache.
_BATCH = 256


class Predictor:
    """A network, for doublets on any grid of velocities. ``name`` stands for it in messages."""

    def __init__(self, graph: bytes, recipe: Recipe, velocity: np.ndarray, name: object) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # ranks, not threads, fill the cores
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise InputError(
                f"{name}: its graph does not load ({one_line(error)[:90]}); copy or train it again"
            ) from None
        self._velocity, self._encode = velocity, Encoder(recipe, velocity)
        inputs = sorted(self._session.get_inputs(), key=lambda tensor: -len(tensor.shape))
        self._names = [tensor.name for tensor in inputs]
        if [tuple(tensor.shape[1:]) for tensor in inputs] != self._encode.shapes:
            raise InputError(f"{name}: its graph does not match its recipe; copy or train it again")

    def shares_grid(self, velocity: np.ndarray) -> bool:
        """Whether ``velocity`` is the grid that the network was trained on."""
        return velocity.shape == self._velocity.shape and bool(np.abs(velocity - self._velocity).max() < 2e-3)

    def __call__(self, velocity: np.ndarray, flux: np.ndarray, error: np.ndarray) -> np.ndarray:
        """(n, 3, 3): the value, 16th and 84th percentile of v, log N and b. A point network's percentiles are NaN."""
        result, same = np.full((len(flux), 3, 3), np.nan), self.shares_grid(velocity)
        for start in range(0, len(flux), _BATCH):
            rows = slice(start, start + _BATCH)
            pixels = (flux[rows], error[rows]) if same else rebin(velocity, flux[rows], error[rows], self._velocity)
            inputs = self._encode(*(np.ascontiguousarray(array, np.float32) for array in pixels))
            output = self._session.run(None, dict(zip(self._names, inputs, strict=True)))[0]
            result[rows, :, : output.shape[2]] = output
        return result
