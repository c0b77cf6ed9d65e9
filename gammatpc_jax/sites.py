"""The places where photons gave up energy, as measured, and their order."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from gammatpc_jax.events import arrays_of, check_numbers
from trackjax import ragged
from trackjax.errors import InputError

MAX_SITES_PER_EVENT = 10_000
DEFAULT_SIGMA_MM = 0.35
_PER_EVENT = ("event", "time_ns")


def default_sigma_keV(energy_keV: np.ndarray) -> np.ndarray:
    """Returns 1% at 1 MeV, falling as the root of the energy."""
    return 0.01 * np.sqrt(1000 * np.maximum(energy_keV, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sites:
    """Event `i`, one photon, owns the rows `offsets[i]:offsets[i + 1]`, in any order."""

    offsets: np.ndarray  # `[events + 1]`
    event: np.ndarray  # `[events]`, ids as numbers or text.
    xyz_mm: np.ndarray  # `[sites, 3]`, in float64.
    energy_keV: np.ndarray  # `[sites]`
    sigma_mm: np.ndarray | None = None  # `[sites, 3]`; None if the source does not say, like the rest.
    sigma_keV: np.ndarray | None = None  # `[sites]`
    direction: np.ndarray | None = None  # `[sites, 3]`, of the recoil electron; zero where it is not known.
    cone68_deg: np.ndarray | None = None  # `[sites]`, the half angle about `direction` that holds 68.3%.
    time_ns: np.ndarray | None = None  # `[events]`, int64.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _rows(self, offsets: np.ndarray, rows: np.ndarray, events: np.ndarray | slice) -> "Sites":
        arrays = {name: array for name, array in arrays_of(self).items() if name != "offsets"}
        return Sites(offsets, **{name: array[events if name in _PER_EVENT else rows] for name, array in arrays.items()})

    def select(self, events: np.ndarray) -> "Sites":
        """Returns the events at these indices."""
        return self._rows(*ragged.select(self.offsets, events), events)

    def where(self, keep: np.ndarray) -> "Sites":
        """Returns the same events with only the rows to `keep`."""
        return self._rows(ragged.offsets_from_counts(keep)[self.offsets], keep, slice(None))

    def in_order(self, order: np.ndarray) -> "Sites":
        """Returns each event's sites by rising `order`, `[sites]`, without those whose order is negative."""
        rows = np.lexsort((order, ragged.owners(self.offsets)))
        return self._rows(self.offsets, rows, slice(None)).where(order[rows] >= 0)

    def with_default_errors(self) -> "Sites":
        """Fills in the errors of position and energy if the source gave none."""
        return dataclasses.replace(
            self,
            sigma_mm=np.full_like(self.xyz_mm, DEFAULT_SIGMA_MM) if self.sigma_mm is None else self.sigma_mm,
            sigma_keV=default_sigma_keV(self.energy_keV) if self.sigma_keV is None else self.sigma_keV,
        )

    def check(self) -> None:
        """Raises if the arrays do not fit together or hold impossible values."""
        arrays, rows = arrays_of(self), np.size(self.energy_keV)
        ragged.check_offsets(arrays.pop("offsets"), items=np.size(self.event), rows=rows)
        for name, array in arrays.items():
            if name not in _PER_EVENT:
                check_numbers(name, array, rows)
            if name.startswith(("sigma", "cone")) and (array < 0).any():
                raise InputError(f"{name} is negative in row {np.argwhere(array < 0)[0, 0]}")
        if (counts := np.diff(self.offsets)).max(initial=0) > MAX_SITES_PER_EVENT:
            raise InputError(f"event {self.event[counts.argmax()]} has over {MAX_SITES_PER_EVENT:,} sites")


class Ordering(NamedTuple):
    """Which site came first. Events that could not be ordered have an `order` of -1 and a `probability` of 0."""

    order: np.ndarray  # `[sites]`, from 0.
    energy_keV: np.ndarray  # `[events]`, of the photon before its first scatter, with whatever escaped.
    sigma_keV: np.ndarray  # `[events]`, of that energy.
    probability: np.ndarray  # `[events]`, that the first two sites are right; 1 by a method that cannot say.
    escape_probability: np.ndarray  # `[events]`, that the photon left with some of its energy.
    scores: np.ndarray  # `[events, 2]`, of the best order and the runner-up, lowest best: MEGAlib's quality factors.
