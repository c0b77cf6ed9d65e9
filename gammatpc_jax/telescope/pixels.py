"""The full measurement: every recoil electron goes through the transport, the readout, site finding and a network."""

import dataclasses

import jax
import numpy as np
from scipy.spatial import KDTree

from gammatpc_jax.events import Heads, Tracks, Truth, arrays_of
from gammatpc_jax.reconstruction.clusters import linked
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.response.readout import read_out
from gammatpc_jax.telescope.calorimetry import NO_RANK, Deposits, Spots, apart_by_photon
from gammatpc_jax.telescope.photons import Interactions
from gammatpc_jax.telescope.volume import Volume
from gammatpc_jax.transport.simulation import ENERGY_RANGE_KEV, simulate_tracks
from trackjax import ragged

_TOGETHER_MM = 10.0  # Interactions this close are read out as one image, so their charge can overlap.
_TO_DRIFT = np.array([1.0, 1.0, -1.0])  # The readout's z runs down from the anode.


def true_deposits(interactions: Interactions) -> Deposits:
    photon = ragged.owners(interactions.offsets)
    rank = np.arange(len(photon)) - interactions.offsets[photon]
    return Deposits(photon, interactions.xyz_mm.astype(np.float64), interactions.energy_keV.astype(np.float64), rank)


def electron_tracks(key: jax.Array, energy_keV: np.ndarray, direction: np.ndarray, step_mm: float) -> Tracks:
    """Returns a track for each electron. One too slow for the transport, with a range under 10 um, is a point."""
    energy_keV, direction = energy_keV.astype(np.float32), direction.astype(np.float32)
    slow = energy_keV < ENERGY_RANGE_KEV[0]
    count = int(slow.sum())
    places, no_photon, length_mm = np.zeros((count, 3), np.float32), np.zeros(count, bool), energy_keV[slow] / 2000
    parts = [
        Tracks(np.arange(count + 1), places, energy_keV[slow], no_photon, energy_keV[slow], direction[slow], length_mm)
    ]
    if not slow.all():
        fast = simulate_tracks(key, energy_keV[~slow], direction=direction[~slow], step_mm=step_mm)
        parts.append(Tracks(**{name: getattr(fast, name) for name in arrays_of(parts[0])}))
    return Tracks.concatenate(parts).select(np.argsort(np.argsort(~slow, kind="stable")))


def find_sites(key: jax.Array, tracks: Tracks, drift_mm: np.ndarray, model: Model) -> tuple[Heads, Truth]:
    """Returns the sites that a model finds in the tracks' images, whose `event` is the track's index, and the truth."""
    voxels = read_out(key, tracks, drift_mm.clip(1e-3), model.detector)
    heads = model.predict(voxels, mixture=False, split=True)
    assert voxels.truth is not None
    return heads.select(np.flatnonzero(heads.has_signal)), voxels.truth


def near_pairs(photon: np.ndarray, xyz_mm: np.ndarray, within_mm: float) -> np.ndarray:
    """Returns `[2, pairs]` rows of one photon."""
    return KDTree(apart_by_photon(photon, xyz_mm), balanced_tree=False).query_pairs(within_mm, output_type="ndarray").T


def _images(tracks: Tracks, head_mm: np.ndarray, image: np.ndarray) -> tuple[Tracks, np.ndarray]:
    """Joins the tracks of each image about the first one's head. Returns them, and those first tracks' indices."""
    order = np.argsort(image, kind="stable")
    starts, tracks = ragged.offsets_from_counts(np.bincount(image)), tracks.select(order)
    first = order[starts[:-1]]
    shift_mm = ((head_mm[order] - head_mm[first][image[order]]) * _TO_DRIFT).astype(np.float32)
    return dataclasses.replace(
        tracks,
        offsets=tracks.offsets[starts],
        xyz_mm=tracks.xyz_mm + np.repeat(shift_mm, np.diff(tracks.offsets), axis=0),
        energy_keV=np.add.reduceat(tracks.energy_keV, starts[:-1]),
        direction=tracks.direction[starts[:-1]],
    ), first


def _with_radiation(sites: Deposits, tracks: Tracks, volume: Volume) -> tuple[Deposits, Tracks]:
    """Moves what the electrons radiated to where it was absorbed, and drops what lies outside the argon."""
    owner = ragged.owners(tracks.offsets)
    xyz_mm = sites.xyz_mm[owner] + tracks.xyz_mm * _TO_DRIFT
    inside = volume.contains(xyz_mm, margin_mm=1e-3)
    local_keV = np.bincount(owner, tracks.edep_keV * (inside & ~tracks.from_photon), len(tracks))
    rows = np.flatnonzero(inside & tracks.from_photon)
    radiated = Deposits(sites.photon[owner[rows]], xyz_mm[rows], tracks.edep_keV[rows], np.full(len(rows), NO_RANK))
    deposits = Deposits(*map(np.concatenate, zip(sites._replace(energy_keV=local_keV), radiated, strict=True)))
    return deposits, dataclasses.replace(tracks, edep_keV=tracks.edep_keV * inside)


def through_the_network(
    key: jax.Array, interactions: Interactions, volume: Volume, model: Model
) -> tuple[Deposits, Spots]:
    """Returns where the energy went, and what the pixels saw of it. A pair counts as one electron."""
    transport_key, readout_key = jax.random.split(key)
    sites = true_deposits(interactions)
    if not len(sites.photon):
        return sites, Spots(sites.photon, sites.xyz_mm, sites.xyz_mm, sites.xyz_mm, sites.energy_keV)
    tracks = electron_tracks(
        transport_key, sites.energy_keV, interactions.direction * _TO_DRIFT, model.config.data.step_mm
    )
    deposits, tracks = _with_radiation(sites, tracks, volume)
    pairs = near_pairs(sites.photon, sites.xyz_mm, _TOGETHER_MM)
    anode_mm = np.round(sites.xyz_mm[:, 2] + volume.drift_mm(sites.xyz_mm), 2)
    images, first = _images(tracks, sites.xyz_mm, linked(pairs[:, np.equal(*anode_mm[pairs])], len(tracks)))
    heads, truth = find_sites(readout_key, images, volume.drift_mm(sites.xyz_mm[first]), model)
    xyz_mm = sites.xyz_mm[first[heads.event]] + (heads.head_mm - truth.head_mm[heads.event]) * _TO_DRIFT
    return deposits, Spots(
        sites.photon[first[heads.event]], xyz_mm, heads.sigma_mm, heads.direction * _TO_DRIFT, heads.cone68_deg
    )
