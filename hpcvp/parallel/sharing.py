"""Handing out pieces of work on request, so that no rank idles and rank 0 works too."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hpcvp.parallel.team import Team, wait_until

Piece = TypeVar("Piece")
Receipt = TypeVar("Receipt")
_ASK, _ANSWER = 7101, 7102
_POLL_S = 0.002


def share_out(
    team: Team, pieces: Iterable[Piece], work: Callable[[Piece], Receipt], collect: Callable[[Receipt], None]
) -> None:
    """Do ``work`` on each piece on some rank, and ``collect`` each receipt on rank 0. Collective.

    Only rank 0's ``pieces`` are read. Pieces and receipts travel as messages, so they should be small: row
    ranges and file names, not pixels.
    """
    if team.is_root:
        _lead(team, pieces, work, collect)
        return
    receipts: list[Receipt] = []
    while True:
        team.comm.send(receipts, 0, _ASK)
        wait_until(lambda: team.comm.iprobe(0, _ANSWER))
        answer = team.comm.recv(None, 0, _ANSWER)
        if not answer:
            return
        receipts = [work(answer[0])]


def _lead(team: Team, pieces: Iterable[Any], work: Callable[[Any], Any], collect: Callable[[Any], None]) -> None:
    remaining, lock, failed = iter(pieces), threading.Lock(), threading.Event()
    arrived: queue.SimpleQueue = queue.SimpleQueue()
    faults: list[BaseException] = []

    def take() -> list[Any]:
        with lock:
            return next(([piece] for piece in remaining), [])

    def dispatch() -> None:
        """Answer the other ranks while the main thread, which makes no MPI call meanwhile, computes."""
        from mpi4py import MPI

        status, working = MPI.Status(), team.size - 1
        try:
            while working and not failed.is_set():
                if not team.comm.iprobe(MPI.ANY_SOURCE, _ASK, status):
                    time.sleep(_POLL_S)
                    continue
                for receipt in team.comm.recv(None, status.source, _ASK):
                    arrived.put(receipt)
                answer = take()
                team.comm.send(answer, status.source, _ANSWER)
                working -= not answer
        except BaseException as fault:
            faults.append(fault)

    dispatcher = threading.Thread(target=dispatch if team.size > 1 else None, daemon=True)
    dispatcher.start()
    try:
        while not faults:
            if not arrived.empty():
                collect(arrived.get())
            elif piece := take():
                collect(work(piece[0]))
            elif dispatcher.is_alive():
                dispatcher.join(_POLL_S)
            elif arrived.empty():
                break
    finally:
        failed.set()
        dispatcher.join()
    if faults:
        raise faults[0]
