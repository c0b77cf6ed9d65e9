"""Predictions, as a table of summaries or in HDF5 with the whole mixture."""

from gammatpc_jax.events import Heads, Mixture, arrays_of
from gammatpc_jax.io import columns
from trackjax import files, tables

_KIND, _VERSION = "gammatpc heads", 1


def read_heads(path: files.PathLike) -> Heads:
    """Reads the HDF5 form."""
    arrays, _ = files.read_arrays(path, kind=_KIND, version=_VERSION, required=("head_mm", "radius95_mm"))
    mixture = Mixture(**arrays.pop("mixture")) if "mixture" in arrays else None
    return Heads(**arrays, mixture=mixture)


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
    for name in ("half_width95", "aleatoric", "epistemic"):
        if (values_mm := arrays_of(heads).get(f"{name}_mm")) is not None:
            table |= columns.split(name + "_{}_mm", values_mm, 5)
    tables.write_table(path, table | ({} if heads.sigma_keV is None else {"sigma_keV": heads.sigma_keV.round(2)}))
