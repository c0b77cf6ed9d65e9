"""Predictions, as a table of summaries or in HDF5 with the whole mixture."""

from gammatpc_jax.events import Heads, arrays_of
from gammatpc_jax.io import columns
from trackjax import files, tables

_KIND, _VERSION = "gammatpc heads", 1


def write_heads(path: files.PathLike, heads: Heads) -> None:
    """Writes a table, or HDF5 if the name ends in `.h5`."""
    if files.is_hdf5_name(path):
        mixture = {} if heads.mixture is None else {"mixture": arrays_of(heads.mixture)}
        files.write_arrays(path, arrays_of(heads) | mixture, kind=_KIND, version=_VERSION)
        return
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
    tables.write_table(path, table)
