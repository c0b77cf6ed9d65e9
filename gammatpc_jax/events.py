"""The pytrees that pass between the stages. Ragged ones give item `i` the rows `offsets[i]:offsets[i + 1]`."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.detector import Detector
from trackjax import ragged
from trackjax.errors import InputError

Tree = TypeVar("Tree")
Array = Any  # NumPy's at the edges, JAX's inside a network.
DEPOSIT_FIELDS = ("xyz_mm", "edep_keV", "from_photon", "length_mm", "electrons")
_VECTOR_FIELDS = ("xyz_mm", "direction", "end_mm", "head_mm", "sigma_mm")


@functools.cache
def tfp_distributions() -> Any:
    """Imports TensorFlow Probability, which takes seconds, on demand."""
    # It would import an installed TensorFlow, which is slow, and then its own half for it, which needs tf-keras.
    hidden = {name: sys.modules[name] for name in {"tensorflow"} & sys.modules.keys()}
    sys.modules["tensorflow"] = None  # type: ignore[assignment]
    try:
        with jax.ensure_compile_time_eval():  # The call may come from inside `jit`, and the import makes constants.
            from tensorflow_probability.substrates.jax import distributions
    finally:
        del sys.modules["tensorflow"]
        sys.modules.update(hidden)
    return distributions


def arrays_of(record: Any) -> dict[str, np.ndarray]:
    """Returns those of a dataclass's fields that hold an array."""
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: np.asarray(value) for name, value in values.items() if isinstance(value, np.ndarray | jax.Array)}


def select_items(record: Any, items: np.ndarray, *, per_row: Sequence[str]) -> Any:
    """Returns some items of a ragged dataclass, whose arrays have one entry an item but for those named `per_row`."""
    offsets, rows = ragged.select(record.offsets, items)
    arrays = {name: array for name, array in arrays_of(record).items() if name != "offsets"}
    return type(record)(offsets, **{n: a.take(rows if n in per_row else items, axis=0) for n, a in arrays.items()})


def concatenate(parts: Sequence[Tree]) -> Tree:
    """Joins pytrees of arrays along their first axis."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def check_numbers(name: str, array: np.ndarray, rows: int, first_row: int = 0) -> None:
    """Raises unless the field `name` is `rows` finite numbers, or vectors if that is its kind."""
    shape = (rows, 3) if name in _VECTOR_FIELDS else (rows,)
    if array.shape != shape or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers of shape {shape}, not {array.dtype} of shape {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} has a NaN or an infinity in row {first_row + np.argwhere(~np.isfinite(array))[0, 0]}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracks:
    """Energy deposits of electrons, each track with its head at the origin."""

    offsets: np.ndarray  # `[tracks + 1]`
    xyz_mm: np.ndarray  # `[deposits, 3]`
    edep_keV: np.ndarray  # `[deposits]`
    from_photon: np.ndarray  # `[deposits]`; these can lie metres away.
    energy_keV: np.ndarray  # `[tracks]`
    direction: np.ndarray  # `[tracks, 3]`, the initial unit vector.
    length_mm: np.ndarray | None = None  # `[deposits]`, the path that left each; recombination by dE/dx needs it.
    electrons: np.ndarray | None = None  # `[deposits]`, where the charge after recombination is already counted.
    path_mm: np.ndarray | None = None  # `[tracks]`, the primary's true path length.
    end_mm: np.ndarray | None = None  # `[tracks, 3]`, where the primary stops.
    n_delta_10keV: np.ndarray | None = None  # `[tracks]`, delta rays made by the primary.
    brems_keV: np.ndarray | None = None  # `[tracks]`, radiated by the primary and its delta rays.
    fluorescence_keV: np.ndarray | None = None  # `[tracks]`, likewise.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def select(self, tracks: np.ndarray) -> "Tracks":
        """Returns the tracks at these indices."""
        return select_items(self, tracks, per_row=DEPOSIT_FIELDS)

    @staticmethod
    def concatenate(parts: Sequence["Tracks"]) -> "Tracks":
        """Joins sets of tracks that have the same optional fields."""
        offsets = ragged.offsets_from_counts(np.concatenate([np.diff(part.offsets) for part in parts]))
        return dataclasses.replace(concatenate(parts), offsets=offsets)

    def check(self, first_track: int = 0, first_row: int = 0) -> None:
        """Raises if the arrays do not fit together or hold impossible values. A file's chunk gives its place."""
        arrays = arrays_of(self)
        tracks, deposits = np.size(self.energy_keV), np.size(self.edep_keV)
        if not tracks:
            raise InputError("there are no tracks")
        ragged.check_offsets(arrays.pop("offsets"), items=tracks, rows=deposits)
        for name, array in arrays.items():
            rows, first = (deposits, first_row) if name in DEPOSIT_FIELDS else (tracks, first_track)
            check_numbers(name, array, rows, first)
            if name not in _VECTOR_FIELDS and (array < 0).any():
                raise InputError(f"{name} is negative in row {first + np.argmax(array < 0)}")
        if (np.abs(np.linalg.norm(self.direction, axis=1) - 1) > 0.01).any():
            raise InputError("direction must hold unit vectors")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Truth:
    """What made each event, in the voxels' frame; all arrays are `[events, ...]`."""

    energy_keV: np.ndarray
    drift_mm: np.ndarray
    head_mm: np.ndarray
    direction: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Voxels:
    """The voxels over threshold in each event."""

    offsets: np.ndarray  # `[events + 1]`
    xyz_mm: np.ndarray  # `[voxels, 3]`, centres, in float64; z is the distance to the anode.
    charge_e: np.ndarray  # `[voxels]`
    event: np.ndarray  # `[events]`, ids as numbers or text.
    detector: Detector | None = None  # None if the source does not say, as a CSV file does not.
    truth: Truth | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def select(self, events: np.ndarray) -> "Voxels":
        """Returns the events at these indices."""
        offsets, rows = ragged.select(self.offsets, events)
        truth = jax.tree.map(lambda array: array[events], self.truth)
        return Voxels(offsets, self.xyz_mm.take(rows, 0), self.charge_e[rows], self.event[events], self.detector, truth)

    def named(self, event: str | int | None) -> "Voxels":
        """Returns the event with this id, or the first for None."""
        ids = [str(name) for name in self.event]
        if event is not None and str(event) not in ids:
            raise InputError(f"there is no event {event}; the ids run from {ids[0]} to {ids[-1]}")
        return self.select(np.array([0 if event is None else ids.index(str(event))]))

    def check(self, first_event: int = 0, first_row: int = 0) -> None:
        """Raises if the arrays do not fit together or hold a NaN. A file's chunk gives its place."""
        if not np.size(self.event):
            raise InputError("there are no events")
        ragged.check_offsets(np.asarray(self.offsets), items=np.size(self.event), rows=np.size(self.charge_e))
        for name, array in (("xyz_mm", self.xyz_mm), ("charge_e", self.charge_e)):
            check_numbers(name, np.asarray(array), np.size(self.charge_e), first_row)
        for name, array in arrays_of(self.truth).items() if self.truth else ():
            check_numbers(name, array, len(self), first_event)

    def dense(self, size: int = 30, *, pitch_mm: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns images `[events, size, size, size]`, and the centre of each one's voxel 0 `[events, 3]` in mm.

        An image is centred on its event's brightest voxel, which says nothing of the truth that the charge does not.
        Voxels outside it are left out. `pitch_mm` is for voxels that carry no detector.
        """
        pitch_mm = pitch_mm or (self.detector or Detector()).pitch_mm
        owner = ragged.owners(self.offsets)
        filled = np.diff(self.offsets) > 0
        corner_mm = np.zeros((len(self), 3))
        corner_mm[filled] = self.xyz_mm[ragged.argmax_rows(self.offsets, self.charge_e)[filled]] - size // 2 * pitch_mm
        cell = np.rint((self.xyz_mm - corner_mm[owner]) / pitch_mm).astype(np.int64)
        inside = ((cell >= 0) & (cell < size)).all(axis=1)
        images = np.zeros((len(self), size, size, size), np.float32)
        images[(owner[inside], *cell[inside].T)] = self.charge_e[inside]
        return images, corner_mm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """The joint distribution of head and direction: each component is a Gaussian times a von Mises-Fisher."""

    weight: Array  # `[events, components]`, summing to one.
    mean_mm: Array  # `[events, components, 3]`
    covariance_mm2: Array  # `[events, components, 3, 3]`
    mean_direction: Array  # `[events, components, 3]`
    concentration: Array  # `[events, components]`
    # `[events, components, 3]`. If given, each component's axes are independent Student's t, and `covariance_mm2` is
    # diagonal and holds their squared scales.
    degrees_of_freedom: Array | None = None

    def replace(self, **changes: Any) -> "Mixture":
        return dataclasses.replace(self, **changes)

    def axis_marginals(self) -> Any:
        """Returns each component's x, y and z as a TensorFlow Probability batch `[events, components, 3]`."""
        tfd, own = tfp_distributions(), jax.tree.map(jnp.asarray, self)
        scale_mm = jnp.sqrt(jnp.diagonal(own.covariance_mm2, axis1=-2, axis2=-1))
        if own.degrees_of_freedom is None:
            return tfd.Normal(own.mean_mm, scale_mm)
        return tfd.StudentT(own.degrees_of_freedom, own.mean_mm, scale_mm)

    def to_tfp(self) -> tuple[Any, Any]:
        """Returns the head's and the direction's marginals as TensorFlow Probability distributions (JAX, float32)."""
        tfd, own = tfp_distributions(), jax.tree.map(jnp.asarray, self)
        if own.degrees_of_freedom is None:
            steadied_mm2 = own.covariance_mm2 * (1 + 1e-5 * jnp.eye(3))  # Or rounding could leave a thin one singular.
            heads = tfd.MultivariateNormalTriL(own.mean_mm, jnp.linalg.cholesky(steadied_mm2))
        else:
            heads = tfd.Independent(self.axis_marginals(), 1)
        which, directions = tfd.Categorical(probs=own.weight), tfd.VonMisesFisher(own.mean_direction, own.concentration)
        return tfd.MixtureSameFamily(which, heads), tfd.MixtureSameFamily(which, directions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Where each event's track began and which way it set off; all arrays are `[events, ...]`."""

    event: np.ndarray
    head_mm: np.ndarray  # The geometric median, which minimises the expected distance to the truth.
    sigma_mm: np.ndarray  # On each axis, the truth is this near `head_mm` with a probability of 68.3%.
    half_width95_mm: np.ndarray  # Likewise, with 95%.
    radius68_mm: np.ndarray  # The sphere about `head_mm` that holds the truth with this probability.
    radius95_mm: np.ndarray
    direction: np.ndarray
    cone68_deg: np.ndarray  # Half angles about `direction`.
    cone95_deg: np.ndarray
    energy_keV: np.ndarray
    status: np.ndarray  # "ok", or why the estimate is not to be relied on.
    mixture: Mixture | None = None  # As the network gave it; calibration changes the regions above, not this.
    aleatoric_mm: np.ndarray | None = None  # The evidential head's two standard deviations on each axis.
    epistemic_mm: np.ndarray | None = None
    sigma_keV: np.ndarray | None = None  # Of `energy_keV`, for events that were split into sites.

    def __len__(self) -> int:
        return len(self.event)

    @property
    def has_signal(self) -> np.ndarray:
        return ~np.isin(self.status, ["empty", "no_signal"])

    def select(self, events: np.ndarray) -> "Heads":
        """Returns the events at these indices."""
        return jax.tree.map(lambda array: array[events], self)
