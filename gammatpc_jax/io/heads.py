"""Predictions, as a table of summaries or in HDF5 with the whole mixture."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from gammatpc_jax.events import Heads, Mixture, arrays_of
from gammatpc_jax.io import columns
from trackjax import files, streams, tables

_KIND, _VERSION = "gammatpc heads", 1


def read_heads(path: files.PathLike) -> Heads:
    """Reads the HDF5 form."""
    arrays, _ = files.read_arrays(path, kind=_KIND, version=_VERSION, required=("head_mm", "radius95_mm"))
    mixture = Mixture(**arrays.pop("mixture")) if "mixture" in arrays else None
    return Heads(**arrays, mixture=mixture)


@contextlib.contextmanager
def heads_writer(path: files.PathLike) -> Iterator[Callable[[Heads], None]]:
    """Yields a function that appends heads to a file, which appears only if the block succeeds."""
    if files.is_hdf5_name(path):
        with streams.array_writer(path, kind=_KIND, version=_VERSION) as append:
            yield lambda heads: append(_head_arrays(heads))
    else:
        with tables.table_writer(path) as append:
            yield lambda heads: append(_head_columns(heads))


def write_heads(path: files.PathLike, heads: Heads) -> None:
    """Writes a table, or HDF5 if the name ends in `.h5`."""
    with heads_writer(path) as append:
        append(heads)


def _head_arrays(heads: Heads) -> dict[str, object]:
    return {**arrays_of(heads), **({} if heads.mixture is None else {"mixture": arrays_of(heads.mixture)})}


def _head_columns(heads: Heads) -> dict[str, np.ndarray]:
    table = {
        "event": heads.event,
        **columns.split("head_{}_mm", heads.head_mm, 5),
        **columns.split("sigma_{}_mm", heads.sigma_mm, 5),
        "radius68_mm": heads.radius68_mm.round(5),
        "radius95_mm": heads.radius95_mm.round(5),
        **columns.split("dir_{}", heads.direction),
        "cone68_deg": heads.cone68_deg.round(2),
        "cone95_deg": heads.cone95_deg.round(2),
        "energy_keV": heads.energy_keV.round(2),
        "status": heads.status,
    }
    for name in ("half_width95", "aleatoric", "epistemic"):
        if (values_mm := arrays_of(heads).get(f"{name}_mm")) is not None:
            table |= columns.split(name + "_{}_mm", values_mm, 5)
    return table | ({} if heads.sigma_keV is None else {"sigma_keV": heads.sigma_keV.round(2)})
