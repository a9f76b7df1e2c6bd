"""Clouds of gas, and unrelated lines beside them, as named arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V


class Clouds:
    """A view of ``rows``, which are packed as the forward model takes them: see ``physics.scene``.

    A metal cloud has a column for each of the absorber's ions, or ABSENT. An interloper has only the last column,
    and its ``v`` is its position. The named arrays are views, so writing to one changes the clouds.
    """

    __slots__ = ("rows",)

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    @classmethod
    def metals(cls, v: ArrayLike, b: ArrayLike, thermal: ArrayLike, logn: ArrayLike) -> "Clouds":
        """``logn`` has shape (clouds, ions), or (ions,) for one cloud."""
        columns = np.atleast_2d(logn)
        rows = np.full((len(columns), COLUMN + columns.shape[1] + 1), ABSENT)
        rows[:, V], rows[:, B], rows[:, THERMAL], rows[:, COLUMN:-1] = v, b, thermal, columns
        return cls(rows)

    @classmethod
    def interloper(cls, position: float, b: float, logn: float, ions: int) -> "Clouds":
        """One unrelated line, beside an absorber of so many ``ions``."""
        return cls(np.array([[position, b, 0.0, *[ABSENT] * ions, logn]]))

    @classmethod
    def joined(cls, parts: Iterable["Clouds"]) -> "Clouds":
        return cls(np.concatenate([part.rows for part in parts]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> "Clouds":
        """Some of the clouds. One number gives a set of one."""
        return Clouds(self.rows[which].reshape(-1, self.rows.shape[1]))

    def __add__(self, other: "Clouds") -> "Clouds":
        return Clouds.joined((self, other))

    def copy(self) -> "Clouds":
        return Clouds(self.rows.copy())

    def without(self, which: Any) -> "Clouds":
        return Clouds(np.delete(self.rows, which, axis=0))

    def in_order(self) -> "Clouds":
        return self[np.argsort(self.v, kind="stable")]

    @property
    def v(self) -> np.ndarray:
        return self.rows[:, V]

    @property
    def b(self) -> np.ndarray:
        """The Doppler width of the lead ion."""
        return self.rows[:, B]

    @property
    def thermal(self) -> np.ndarray:
        """The share of b² that is heat."""
        return self.rows[:, THERMAL]

    @property
    def logn(self) -> np.ndarray:
        """Shape (clouds, ions + 1): the lead ion first, and an interloper's column last."""
        return self.rows[:, COLUMN:]

    @property
    def present(self) -> np.ndarray:
        return self.logn > ABSENT

    @property
    def columns(self) -> np.ndarray:
        """N in cm⁻², and 0 where it is absent."""
        return np.where(self.present, 10**self.logn, 0)

    @property
    def is_metal(self) -> np.ndarray:
        return self.rows[:, -1] <= ABSENT

    def merged(self) -> "Clouds":
        """One cloud with the columns, the centre and the spread of all of these."""
        columns = self.columns
        share, summed = columns.sum(axis=1) / columns.sum(), columns.sum(axis=0)
        row = share @ self.rows
        row[B] = np.sqrt(share @ (self.b**2 + 2 * (self.v - row[V]) ** 2))
        row[COLUMN:] = np.log10(summed, out=np.full(len(summed), ABSENT), where=summed > 0)
        return Clouds(row[None])
