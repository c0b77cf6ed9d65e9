"""The paper's data set: one sample of electrons, read out at each drift, and its splits."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax import Detector, Tracks, Voxels, read_out, simulate_tracks
from gammatpc_jax.events import concatenate
from gammatpc_jax.reconstruction.convolutions import SIDE
from trackjax import ragged

_TRACKS_PER_CALL = 4096


class Sample(NamedTuple):
    training: Voxels
    test: Voxels
    calibration: Voxels  # Beyond the paper's electrons, so that its splits stay whole.


def _without_far_photons(tracks: Tracks, reach_mm: float) -> Tracks:
    far = tracks.from_photon & (np.abs(tracks.xyz_mm).max(axis=1) > reach_mm)
    return dataclasses.replace(tracks, xyz_mm=tracks.xyz_mm * ~far[:, None], edep_keV=tracks.edep_keV * ~far)


def _cropped(voxels: Voxels, reach_mm: float) -> Voxels:
    assert voxels.truth is not None
    near = np.abs(voxels.xyz_mm - voxels.truth.head_mm[ragged.owners(voxels.offsets)]).max(axis=1) < reach_mm
    offsets = ragged.offsets_from_counts(near)[voxels.offsets]
    return dataclasses.replace(voxels, offsets=offsets, xyz_mm=voxels.xyz_mm[near], charge_e=voxels.charge_e[near])


def whole_images(key: jax.Array, energy_keV: np.ndarray, drift_mm: float, detector: Detector) -> Voxels:
    """Returns events as the paper has them: one track, in an image with noise all over it, or for a few most of it.

    A key gives the same tracks at every drift. Noise is drawn over a wide window, and then cut down to a cube that
    reaches well past any image, so that neither edge says where the head is.
    """
    wide, parts = dataclasses.replace(detector, noise_window_voxels=3 * SIDE), []
    for start in range(0, len(energy_keV), _TRACKS_PER_CALL):
        transport_key, readout_key = jax.random.split(jax.random.fold_in(key, start))
        tracks = simulate_tracks(transport_key, energy_keV[start : start + _TRACKS_PER_CALL])
        tracks = _without_far_photons(tracks, SIDE / 2 * detector.pitch_mm)
        voxels = read_out(jax.random.fold_in(readout_key, round(drift_mm)), tracks, drift_mm, wide)
        parts.append(_cropped(dataclasses.replace(voxels, detector=None), 0.8 * SIDE * detector.pitch_mm))
    offsets = ragged.offsets_from_counts(np.concatenate([np.diff(part.offsets) for part in parts]))
    return dataclasses.replace(concatenate(parts), offsets=offsets, event=np.arange(len(energy_keV)), detector=detector)


def simulate(config: ConfigDict, drift_mm: float) -> Voxels:
    """Returns the paper's electrons and then those for calibration, with the energies in turn."""
    study = config.study
    energy_keV = np.resize(study.energies_keV, study.electrons + study.calibration_electrons)
    return whole_images(jax.random.key(config.seed), energy_keV, drift_mm, Detector(**config.detector))


def split(config: ConfigDict, voxels: Voxels, test_fraction: float) -> Sample:
    """The test set comes first, so a smaller one is the start of a larger one."""
    electrons = config.study.electrons
    test, training, calibration = np.split(np.arange(len(voxels)), [round(test_fraction * electrons), electrons])
    return Sample(*map(voxels.select, (training, test, calibration)))
