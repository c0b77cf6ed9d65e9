"""Site finding: cuts a photon's voxels into its electrons' tracks, and measures those too faint for a network."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Heads, Voxels
from gammatpc_jax.reconstruction.clusters import blur_variance, touching_groups
from gammatpc_jax.response import drift
from trackjax import ragged

FAINT_KEV = 30.0
_FALSE_SITES_PER_VOXEL = 5e-8  # For each size of group; a few sizes matter.
_MOST_NOISE_VOXELS = 6
_HEAD_OFFSET_MM = 0.9  # From a 1 MeV track's centroid, on one axis.
_SHAPES_PER_VOXEL = 21.0  # How many times more groups of touching voxels there are with each voxel more.
# Fitted to simulated tracks, so that 68% lie within one stated error. The first two are in voxels squared.
_CENTROID_VARIANCE, _BLUR_SHARE, _GAIN_ERROR, _FAINT_ERROR = 0.055, 0.025, 0.025, 0.11
_ISOTROPIC_CONES_DEG = np.degrees(np.arccos(1 - 2 * np.array([0.683, 0.95])))
_RADII_SIGMAS = np.sqrt(special.chdtri(3, [1 - 0.683, 0.05]))


def _stands_out(charge_e: np.ndarray, label: np.ndarray, detector: Detector) -> np.ndarray:
    """Returns, for each group, whether noise would hardly ever make one of its size that is as bright."""
    sizes = np.bincount(label)
    if not detector.noise_e:
        return sizes > 0
    log_over = special.log_ndtr(-detector.threshold_e / detector.noise_e)
    surprise = np.bincount(label, (log_over - special.log_ndtr(-charge_e / detector.noise_e)).clip(0))
    log_shapes = np.maximum((sizes - 1) * np.log(_SHAPES_PER_VOXEL) - 0.5, 0)
    # For noise, each voxel's surprise is exponential, so their sum follows a gamma distribution.
    log_rate = log_shapes + sizes * log_over + np.log(special.gammaincc(sizes, surprise) + 1e-300)
    return log_rate < np.log(_FALSE_SITES_PER_VOXEL)


def split_events(voxels: Voxels, detector: Detector) -> Voxels:
    """Returns each track as an event with its photon's id, the brightest first. A photon with none stays, empty."""
    if not len(voxels.charge_e):
        return dataclasses.replace(voxels, truth=None)
    rows, label, _ = touching_groups(voxels, detector)
    kept = _stands_out(voxels.charge_e[rows], label, detector)[label]
    rows, (_, first, label) = rows[kept], np.unique(label[kept], return_index=True, return_inverse=True)
    photon = ragged.owners(voxels.offsets)[rows[first]]
    photon = np.append(photon, np.setdiff1d(np.arange(len(voxels)), photon))
    order = np.lexsort((-np.bincount(label, voxels.charge_e[rows], len(photon)), photon))
    rows = rows[np.argsort(np.argsort(order)[label], kind="stable")]
    offsets = ragged.offsets_from_counts(np.bincount(label, minlength=len(photon))[order])
    return Voxels(offsets, voxels.xyz_mm[rows], voxels.charge_e[rows], voxels.event[photon[order]], voxels.detector)


def _whole_charge_e(seen_e: np.ndarray, cloud_voxels: np.ndarray, detector: Detector) -> np.ndarray:
    """Adds what a Gaussian cloud loses under the threshold. `cloud_voxels` is its charge over its peak voxel's."""
    floor_e = max(detector.threshold_e, 1.0) * cloud_voxels
    peak_over_threshold = np.geomspace(1.0001, 1e7, 200)
    seen_share = special.chdtr(3, 2 * np.log(peak_over_threshold))
    return floor_e * np.interp(seen_e / floor_e, peak_over_threshold * seen_share, peak_over_threshold)


def _centroid_sigma_mm(sizes: np.ndarray, blur: np.ndarray, energy_keV: np.ndarray, detector: Detector) -> np.ndarray:
    """Returns how far the head may be from the centroid, `[tracks, 3]`: by the readout and the track's length."""
    readout_mm2 = detector.pitch_mm**2 * (_CENTROID_VARIANCE + _BLUR_SHARE * blur) / sizes.clip(1)[:, None] ** 0.75
    return np.sqrt(readout_mm2 + (_HEAD_OFFSET_MM * (energy_keV[:, None] / 1000) ** 1.35) ** 2)


def as_sites(heads: Heads, tracks: Voxels, detector: Detector) -> Heads:
    """Gives every track an error of energy, and its centroid if it is faint or the network can make nothing of it."""
    sizes, charge_e = np.diff(tracks.offsets), ragged.sum_rows(tracks.offsets, tracks.charge_e)
    centroid_mm = ragged.sum_rows(tracks.offsets, tracks.xyz_mm * tracks.charge_e[:, None]) / charge_e.clip(1)[:, None]
    blur = blur_variance(centroid_mm[:, 2], detector)
    cloud_voxels = np.maximum(np.sqrt((2 * np.pi * (blur - 1 / 12).clip(0)).prod(axis=1)), 0.3)
    keV_per_e = drift.nominal_energy_keV(detector, np.ones(len(heads)), centroid_mm[:, 2])
    point_keV = keV_per_e * _whole_charge_e(charge_e, cloud_voxels, detector)
    sigma_mm = _centroid_sigma_mm(sizes, blur, point_keV, detector)
    radii_mm = np.sqrt((sigma_mm**2).mean(axis=1)) * _RADII_SIGMAS[:, None]

    doubted = ~heads.has_signal | (heads.radius68_mm > 3 * radii_mm[0] + detector.pitch_mm)
    # Diffusion would have spread a real deposit over more voxels than this.
    is_noise = (sizes == 0) | (doubted & (sizes < np.minimum(cloud_voxels, _MOST_NOISE_VOXELS)))
    plain = ~is_noise & (doubted | (heads.energy_keV < FAINT_KEV))
    energy_keV = np.where(plain, point_keV, heads.energy_keV).astype(np.float32)
    unseen_e2 = (detector.noise_e**2 + (detector.threshold_e / 3) ** 2) * (sizes + 3 * cloud_voxels)
    relative_keV = np.where(plain, _FAINT_ERROR, _GAIN_ERROR) * energy_keV
    sigma_keV = (np.sqrt(keV_per_e**2 * unseen_e2 + relative_keV**2) * (sizes > 0)).astype(np.float32)

    status = np.select([plain, is_noise & (sizes > 0)], ["centroid", "no_signal"], heads.status)
    fields: dict[str, Any] = vars(heads) | {"energy_keV": energy_keV, "sigma_keV": sigma_keV, "status": status}
    own = {"head_mm": centroid_mm, "sigma_mm": sigma_mm, "half_width95_mm": 1.96 * sigma_mm}
    own |= dict(zip(("radius68_mm", "radius95_mm"), radii_mm, strict=True))
    own |= dict(zip(("cone68_deg", "cone95_deg"), _ISOTROPIC_CONES_DEG, strict=True))
    for name, values in own.items():
        fields[name] = np.where(plain, np.transpose(values), fields[name].T).T.astype(fields[name].dtype)
    return Heads(**fields)
