"""Between ragged files, where item `i` owns rows `offsets[i]:offsets[i + 1]`, and the padded batches of kernels."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trackjax.errors import InputError


def offsets_from_counts(counts: np.ndarray) -> np.ndarray:
    """Returns `[items + 1]` offsets."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def check_offsets(offsets: np.ndarray, *, items: int, rows: int) -> None:
    """Raises unless `offsets` shares `rows` rows out among `items` items."""
    shaped = offsets.shape == (items + 1,) and offsets.dtype.kind in "iu"
    if not shaped or offsets[0] != 0 or offsets[-1] != rows or np.any(offsets[1:] < offsets[:-1]):
        raise InputError(f"offsets must be {items + 1} whole numbers that rise from 0 to {rows}")


def owners(offsets: np.ndarray) -> np.ndarray:
    """Returns the item that owns each row, `[rows]`."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def sum_rows(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns each item's sum of `values[rows, ...]` in float64; zero for an item with no rows."""
    sums = np.zeros((len(offsets) - 1, *values.shape[1:]))
    filled = offsets[1:] > offsets[:-1]
    sums[filled] = np.add.reduceat(values, offsets[:-1][filled], axis=0, dtype=np.float64)
    return sums


def argmax_rows(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the row of each item's largest value, the first if several tie; -1 for an item with no rows."""
    best = np.full(len(offsets) - 1, -1)
    filled = offsets[1:] > offsets[:-1]
    starts = offsets[:-1][filled]
    winners = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), np.diff(offsets)[filled]))
    best[filled] = winners[np.searchsorted(winners, starts)]
    return best


def select(offsets: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets of `items` taken in that order, and the rows that they own."""
    counts = offsets[items + 1] - offsets[items]
    taken = offsets_from_counts(counts)
    return taken, np.arange(taken[-1]) + np.repeat(offsets[items] - taken[:-1], counts)


def round_up(count: np.ndarray | int, *, smallest: int, steps_per_doubling: int = 1) -> np.ndarray:
    """Returns the next of a geometric ladder of sizes, so that few shapes are ever compiled."""
    count = np.maximum(count, smallest)
    octave = smallest * 2 ** np.floor(np.log2(count / smallest)).astype(np.int64)
    step = np.maximum(octave // steps_per_doubling, 1)
    return -(-count // step) * step


def pad_to(array: np.ndarray, size: int) -> np.ndarray:
    """Lengthens the first axis by repeating the last row, which is always a valid input to a kernel."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.repeat(array[-1:], size - len(array), axis=0)])


def blocks(tree: Any, size: int) -> Iterator[Any]:
    """Cuts a pytree of arrays along their first axis into blocks of one size; the last is padded."""
    for start in range(0, len(jax.tree.leaves(tree)[0]), size):
        yield jax.tree.map(lambda array, start=start: pad_to(array[start : start + size], size), tree)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Items of like size as one padded block."""

    items: np.ndarray  # `[real]`; the slots after these repeat the last item.
    starts: np.ndarray  # `[size]`, each slot's first row.
    counts: np.ndarray  # `[size]`
    capacity: int

    @property
    def mask(self) -> np.ndarray:
        """`[size, capacity]`, true where a row is real."""
        return np.arange(self.capacity) < self.counts[:, None]

    def per_item(self, values: np.ndarray) -> np.ndarray:
        """Turns `[items, ...]` into `[size, ...]`."""
        return pad_to(values[self.items], len(self.starts))

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Turns `[rows, ...]` into `[size, capacity, ...]`, with zeros as padding."""
        padded = np.zeros((len(self.starts), self.capacity, *values.shape[1:]), values.dtype)
        if len(values):
            np.take(values, self.starts[:, None] + np.arange(self.capacity), axis=0, mode="clip", out=padded)
            padded[~self.mask] = 0
        return padded


def batch_of(offsets: np.ndarray, items: np.ndarray, *, size: int, capacity: int) -> Batch:
    """Returns the given items as one block; none may own more than `capacity` rows."""
    slots = pad_to(items, size)
    return Batch(items, offsets[slots], offsets[slots + 1] - offsets[slots], capacity)


def batches(
    offsets: np.ndarray,
    *,
    rows_per_batch: int,
    smallest: int = 8,
    steps_per_doubling: int = 1,
    items: np.ndarray | None = None,
    most_items: int | None = None,
) -> Iterator[Batch]:
    """Yields every item, or the given ones, once. A batch's shape depends on its capacity alone."""
    items = np.arange(len(offsets) - 1) if items is None else items
    capacities = round_up(offsets[items + 1] - offsets[items], smallest=smallest, steps_per_doubling=steps_per_doubling)
    for capacity in map(int, np.unique(capacities)):
        alike = items[capacities == capacity]
        size = min(max(rows_per_batch // capacity, 1), most_items or rows_per_batch)
        for start in range(0, len(alike), size):
            yield batch_of(offsets, alike[start : start + size], size=size, capacity=capacity)


def group_by_name(names: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct names in order (by value if all are whole numbers), their offsets, and their rows."""
    starts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))  # Most files are grouped already.
    distinct, item = np.unique(names[starts].astype(np.dtypes.StringDType()), return_inverse=True)
    if np.strings.isdecimal(distinct).all():
        order = np.argsort(np.strings.str_len(distinct), kind="stable")
        distinct, item = distinct[order], np.argsort(order)[item]
    item = np.repeat(item, np.diff(starts, append=len(names)))
    return distinct.astype(object), offsets_from_counts(np.bincount(item)), np.argsort(item, kind="stable")
