"""Covers each event's charge with small boxes of voxels that do not overlap.

A box that is too large is halved, and each half shrinks to the deposits that reach it. So a track of any length, at any
pitch and with photon deposits metres away, is read out whole, and each voxel gets its noise once.
"""

from typing import NamedTuple

import numpy as np

from trackjax import ragged


class Boxes(NamedTuple):
    event: np.ndarray  # `[boxes]`
    first: np.ndarray  # `[3, boxes]`, the lowest voxel.
    last: np.ndarray  # `[3, boxes]`, the highest, inclusive.
    offsets: np.ndarray  # `[boxes + 1]`, into `deposits`.
    deposits: np.ndarray  # Rows of the deposits that reach each box.

    def take(self, boxes: np.ndarray) -> "Boxes":
        offsets, rows = ragged.select(self.offsets, boxes)
        return Boxes(self.event[boxes], self.first[:, boxes], self.last[:, boxes], offsets, self.deposits[rows])

    @property
    def side(self) -> np.ndarray:
        """`[boxes]`, the longest edge in voxels."""
        return (self.last - self.first).max(axis=0) + 1


def _join(parts: list[Boxes]) -> Boxes:
    event, first, last, _, deposits = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    offsets = ragged.offsets_from_counts(np.concatenate([np.diff(part.offsets) for part in parts]))
    return Boxes(event, first, last, offsets, deposits)


def bounds(offsets: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounding boxes, `[3, items]` twice, of items that each own at least one of `[3, rows]`."""
    return np.minimum.reduceat(first, offsets[:-1], axis=1), np.maximum.reduceat(last, offsets[:-1], axis=1)


def _halves(boxes: Boxes, first: np.ndarray, last: np.ndarray) -> list[Boxes]:
    """Cuts boxes across their longest edge, and shrinks each half to its deposits."""
    longest = np.arange(3)[:, None] == (boxes.last - boxes.first).argmax(axis=0)
    middle = (boxes.first + boxes.last) // 2
    owner = ragged.owners(boxes.offsets)
    first, last = first.take(boxes.deposits, axis=1), last.take(boxes.deposits, axis=1)
    halves = []
    for low, high in (
        (boxes.first, np.where(longest, middle, boxes.last)),
        (np.where(longest, middle + 1, boxes.first), boxes.last),
    ):
        reaches = np.flatnonzero(((first <= high.take(owner, axis=1)) & (last >= low.take(owner, axis=1))).all(axis=0))
        offsets = np.searchsorted(reaches, boxes.offsets)
        filled = np.flatnonzero(np.diff(offsets))
        offsets = np.append(offsets[filled], len(reaches))
        tight_low, tight_high = bounds(offsets, first.take(reaches, axis=1), last.take(reaches, axis=1))
        low, high = np.maximum(low[:, filled], tight_low), np.minimum(high[:, filled], tight_high)
        halves.append(Boxes(boxes.event[filled], low, high, offsets, boxes.deposits[reaches]))
    return halves


def cover(offsets: np.ndarray, first: np.ndarray, last: np.ndarray, *, largest_side: int) -> Boxes:
    """Returns boxes for events whose deposits reach from voxel `first` to `last`, both `[3, deposits]`."""
    boxes = Boxes(np.arange(len(offsets) - 1), *bounds(offsets, first, last), offsets, np.arange(offsets[-1]))
    done = []
    while (too_large := boxes.side > largest_side).any():
        done.append(boxes.take(np.flatnonzero(~too_large)))
        boxes = _join(_halves(boxes.take(np.flatnonzero(too_large)), first, last))
    return _join([*done, boxes])
