"""Progress from one rank: a bar on a terminal, and a plain line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from hpcvp.parallel.team import Team

log = logging.getLogger(__name__)
_LINE_EVERY_S = 10.0


@contextlib.contextmanager
def progress(
    team: Team, title: str, total: int, done: int = 0, *, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done. Silent unless hpcvp's logger is at INFO."""
    if not (shown and team.is_root and log.isEnabledFor(logging.INFO)):
        yield lambda amount: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
    else:
        started = last = time.monotonic()
        resumed = done

        def advance(amount: int) -> None:
            nonlocal done, last
            done, now = done + amount, time.monotonic()
            if now - last >= _LINE_EVERY_S and resumed < done < total:
                last, left = now, (now - started) * (total - done) / (done - resumed)
                log.info("%s: %d of %d (%.0f%%), about %.0f s left", title, done, total, 100 * done / total, left)

        yield advance
