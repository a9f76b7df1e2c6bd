"""The entry point: one place that starts MPI, and one that turns any failure into the end of the whole job."""

import errno
import gc
import logging
import os
import sys
import traceback

import typer

from hpcvp.cli.commands import app
from hpcvp.errors import InputError, one_line
from hpcvp.parallel.team import World


class _Messages(logging.Handler):
    """Writes to whatever ``sys.stderr`` is at the time, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"hpcvp: {record.getMessage()}", file=sys.stderr, flush=True)


def main() -> None:
    # Ranks fill the cores. Our matrices are too small to gain from BLAS threads, which are slow to start too.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    # Imports make a million objects that never die, and the collector would keep walking through them.
    gc.set_threshold(100_000, 50, 50)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a job's locale may lack Å and ±
    log = logging.getLogger("hpcvp")
    log.addHandler(_Messages())
    log.setLevel(logging.INFO)
    log.propagate = False
    world = World()
    try:
        world.join()
        status = app(obj=world, prog_name="hpcvp", standalone_mode=False)
    except InputError as error:
        world.fail(one_line(error))
    except BrokenPipeError:  # whoever read our output has seen enough
        os._exit(1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space and run the same command: finished pieces are kept" if full else "check the path"
        world.fail(f"{error.filename or 'output'}: {error.strerror or one_line(error)}; {remedy}")
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if hasattr(error, "format_message"):  # a mistake in the arguments
            world.fail(f"{one_line(Exception(error.format_message()))} See 'hpcvp --help'.", 2)
        world.fail(f"internal error; please report it\n{traceback.format_exc()}")
    if status == 130:
        world.fail("interrupted; run the same command to resume", status)
    gc.freeze()  # and so is the last collection, at exit
    sys.exit(status)
