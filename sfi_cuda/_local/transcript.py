"""What a cache knows of its own past: its tokens, and the places that it can go back to."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

UNKNOWN = -1
"""The id of a token that came as an embedding, or that a stock model or the user put there."""
PADDING = -2

_MOST_CHECKPOINTS, _MOST_BYTES = 64, 1 << 30


class Checkpoint(NamedTuple):
    """The state of the layers that are not paged, in host memory. Copies of a cache share it."""

    tensors: dict[str, Tensor]
    rows: list[int]
    """For each row of the cache, its row in `tensors`."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def by_row(self) -> dict[str, Tensor]:
        return {name: x[self.rows] for name, x in self.tensors.items()}


class Transcript(NamedTuple):
    ids: Tensor
    """[batch, any]. Columns past the cache's width mean nothing, and missing ones are unknown."""
    checkpoints: dict[int, Checkpoint]
    """By the cache's width at that time."""
    media: str | None = ""
    """A digest of the images and the like that came with the ids. It is empty for text alone, and
    None if that is not known."""
    shifts: Tensor | None = None
    """[batch, 1]: what the model adds to the positions that follow an image."""
    origin: str | None = None
    """A digest of the model that filled the cache."""

    def filled_by(self, origin: str) -> Transcript:
        """No model can save a cache that two have filled."""
        return self._replace(origin=origin if self.origin in (None, origin) else "several")

    def take_rows(self, rows: list[int]) -> Transcript:
        checkpoints = {
            width: Checkpoint(x.tensors, [x.rows[row] for row in rows])
            for width, x in self.checkpoints.items()
        }
        shifts = None if self.shifts is None else self.shifts[rows]
        return self._replace(ids=self.ids[rows], checkpoints=checkpoints, shifts=shifts)

    def up_to(self, width: int) -> Transcript:
        if not width:
            return Transcript(self.ids, {})
        return self._replace(checkpoints={n: x for n, x in self.checkpoints.items() if n <= width})

    def with_checkpoint(self, width: int, new: Checkpoint) -> Transcript:
        """If there are too many, those give way that save the least reading."""
        held = self.checkpoints | {width: new}
        while len(held) > 2 and (
            len(held) > _MOST_CHECKPOINTS or sum(x.nbytes for x in held.values()) > _MOST_BYTES
        ):
            del held[least_useful(sorted(held)[:-1])]
        return self._replace(checkpoints=held)


def least_useful(widths: list[int]) -> int:
    """Of ascending widths of checkpoints, the one that is nearest to the one before it."""
    return min(zip(widths, [0, *widths], strict=False), key=lambda pair: pair[0] - pair[1])[0]
