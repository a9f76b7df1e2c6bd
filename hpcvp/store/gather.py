"""Scatter pieces of a catalogue over the ranks, and gather them in order: what ``predict`` and ``fit`` share."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.store.catalogue import write_catalogue
from hpcvp.store.journal import Journal, Receipt, Tables
from hpcvp.store.output import Output, replacing

Piece = TypeVar("Piece")


def gather_catalogue(
    team: Team,
    output: Output,
    types: Mapping[str, np.dtype],
    pieces: Sequence[Piece],
    work: Callable[[Piece], Tables],
    title: str,
) -> None:
    """Do the ``pieces`` that no earlier run finished, and write ``output.result``. Collective.

    Only rank 0 needs ``pieces``. It appends each piece as soon as all before it are in, so it holds one at a time.
    """
    journal = Journal(output.work, types)
    waiting = {receipt.piece: receipt for receipt in journal.receipts()} if team.is_root else {}
    finished, written = set(waiting), 0
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(progress(team, title, len(pieces), len(finished)))
        if team.is_root:
            temporary = stack.enter_context(replacing(output.result))
            append = stack.enter_context(write_catalogue(temporary, output.stamp, types))

        def drain() -> None:
            nonlocal written
            while written in waiting:
                append(journal.read(waiting.pop(written)))
                written += 1

        def collect(receipt: Receipt) -> None:
            waiting[receipt.piece] = receipt
            advance(1)
            drain()

        todo = (numbered for numbered in enumerate(pieces) if numbered[0] not in finished)
        share_out(team, todo, lambda numbered: journal.append(numbered[0], work(numbered[1])), collect)
        drain()
