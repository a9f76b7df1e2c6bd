"""Starting TensorFlow quietly on a rank's own cores or GPU, and Horovod, which stays behind this module."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.parallel.team import Team


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back what TensorFlow's libraries print, and show it only if something fails."""
    sys.stdout.flush()
    sys.stderr.flush()
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as held:
        for stream in kept:
            os.dup2(held.fileno(), stream)
        try:
            yield
            sys.stdout.flush()
            held.truncate(0)
        finally:
            sys.stderr.flush()
            for stream, original in kept.items():
                os.dup2(original, stream)
                os.close(original)
            held.seek(0)
            sys.stderr.write(held.read().decode(errors="replace"))


def start_tensorflow(team: Team) -> None:
    """Import TensorFlow, with a thread for each of this rank's cores and one GPU a local rank. Collective."""
    cores, local_rank = team.cores(), team.local_rank()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with quiet():
            import tensorflow as tf
            import tf2onnx  # noqa: F401  (needed only after the last epoch, which is too late to miss it)

            gpus = tf.config.list_physical_devices("GPU")
    except ImportError as error:
        raise InputError(f"training needs {error.name}; run scripts/setup.sh, or pip install '.[train]'") from None
    tf.get_logger().setLevel("ERROR")
    with contextlib.suppress(RuntimeError):  # a program that has already used TensorFlow keeps its own settings
        tf.config.threading.set_intra_op_parallelism_threads(cores)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        if gpus:
            gpu = gpus[local_rank % len(gpus)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)


class Averager:
    """Averages tensors over the ranks with Horovod. One process needs none. Every method is collective."""

    def __init__(self, team: Team) -> None:
        self._horovod: Any = None
        self.is_shared = team.size > 1
        if self.is_shared:
            # Horovod's thread looks for work once a cycle. A long cycle adds to every step, and with a short
            # one the thread takes the core from the training.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "2")
            try:
                with quiet():
                    import horovod.tensorflow as horovod
            except ImportError as error:
                raise InputError(
                    f"training on {team.size} ranks needs Horovod ({one_line(error)}); "
                    "run scripts/setup.sh, or use one rank"
                ) from None
            horovod.init(team.comm)
            self._horovod = horovod

    def mean(self, tensor: Any) -> Any:
        """The mean of ``tensor`` over the ranks, the same to the last bit on each."""
        return tensor if self._horovod is None else self._horovod.allreduce(tensor)

    def agree(self, variables: list[Any]) -> None:
        """Give the floating-point ``variables`` their mean over the ranks."""
        for variable in variables if self._horovod else ():
            if np.dtype(variable.dtype).kind == "f":
                variable.assign(self.mean(variable.value))

    def broadcast(self, variables: list[Any]) -> None:
        """Give ``variables`` rank 0's values."""
        for variable in variables if self._horovod else ():
            variable.assign(self._horovod.broadcast(variable.value, 0))
