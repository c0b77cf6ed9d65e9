"""From a photon's true interactions to its measured sites, by the full chain or from a table of errors."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gammatpc_jax.events import concatenate
from gammatpc_jax.keys import host_generator
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.telescope import error_tables, pixels
from gammatpc_jax.telescope.calorimetry import Calorimeter, Measured, gather_sites
from gammatpc_jax.telescope.photons import Interactions
from gammatpc_jax.telescope.volume import Volume
from trackjax import ragged
from trackjax.errors import InputError

_PHOTONS_PER_CHUNK = 2**13


def measure_sites(
    key: jax.Array,
    interactions: Interactions,
    model: Model,
    *,
    volume: Volume | None = None,
    calorimeter: Calorimeter | None = None,
    table: error_tables.ErrorTable | None = None,
    exact_positions: bool = False,
) -> Measured:
    """Returns each photon's sites as the model's detector would give them.

    With no `table`, every electron is simulated, read out and shown to the network. With one, errors are drawn from
    it, and `exact_positions` then takes away those of the positions that the pixels see.
    """
    volume, calorimeter = volume or Volume(), calorimeter or Calorimeter()
    calorimeter.check()
    if exact_positions and table is None:
        raise InputError("exact positions need a table of errors, which says what the pixels see")
    if not volume.contains(interactions.xyz_mm, margin_mm=0.1).all():
        raise InputError("these photons interacted outside the volume; give the one that they were simulated in")
    parts = []
    for start in range(0, len(interactions), _PHOTONS_PER_CHUNK):
        chunk = interactions.select(np.arange(start, min(start + _PHOTONS_PER_CHUNK, len(interactions))))
        pixel_key, energy_key = jax.random.split(jax.random.fold_in(key, start))
        if table is None:
            seen = pixels.through_the_network(pixel_key, chunk, volume, model)
        else:
            seen = error_tables.from_the_table(pixel_key, chunk, volume, table, model.detector, exact=exact_positions)
        setting: dict[str, Any] = {"volume": volume, "detector": model.detector, "calorimeter": calorimeter}
        parts.append(gather_sites(host_generator(energy_key), *seen, photons=len(chunk), **setting))
    sites, true_rank = concatenate(parts)
    offsets = ragged.offsets_from_counts(np.concatenate([np.diff(part.sites.offsets) for part in parts]))
    return Measured(dataclasses.replace(sites, offsets=offsets, event=np.arange(len(interactions))), true_rank)
