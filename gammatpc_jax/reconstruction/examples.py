"""Events to learn from: fresh tracks, or a user's own in fresh orientations, each with a fresh readout."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy.spatial.transform import Rotation

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, Voxels
from gammatpc_jax.keys import host_generator
from gammatpc_jax.reconstruction.clusters import blur_variance, find_clusters
from gammatpc_jax.reconstruction.seams import Encoder, Labels, Views
from gammatpc_jax.response import drift
from gammatpc_jax.response.readout import read_out
from gammatpc_jax.transport.simulation import simulate_tracks
from trackjax import ragged
from trackjax.errors import InputError


class Examples(NamedTuple):
    views: Views
    labels: Labels
    rows: np.ndarray  # Of the events that have a voxel, in the events' order.


def between_knots(rng: np.random.Generator, knots: tuple[float, ...], count: int) -> np.ndarray:
    """Gives each interval an equal share of values, uniform in the logarithm."""
    log_value = np.interp(rng.uniform(0, len(knots) - 1, count), np.arange(len(knots)), np.log(knots))
    return np.clip(np.exp(log_value), knots[0], knots[-1])


def reoriented(rng: np.random.Generator, tracks: Tracks) -> Tracks:
    """Turns each track about its head at random."""
    rotation = Rotation.from_quat(rng.normal(size=(len(tracks), 4))).as_matrix().astype(np.float32)
    return dataclasses.replace(
        tracks,
        xyz_mm=np.einsum("dij,dj->di", np.repeat(rotation, np.diff(tracks.offsets), axis=0), tracks.xyz_mm),
        direction=np.einsum("tij,tj->ti", rotation, tracks.direction),
        end_mm=None,
    )


def with_gain(tracks: Tracks, gain: np.ndarray) -> Tracks:
    """Scales each track's charge, and not its true energy."""
    scale = np.repeat(gain.astype(np.float32), np.diff(tracks.offsets))
    electrons = None if tracks.electrons is None else tracks.electrons * scale
    return dataclasses.replace(tracks, edep_keV=tracks.edep_keV * scale, electrons=electrons)


def examples_of(
    voxels: Voxels, detector: Detector, encoder: Encoder, *, diffusion_error: np.ndarray | float = 1.0
) -> Examples:
    """Returns views and labels. They go the way that `predict` goes."""
    assert voxels.truth is not None
    clusters = find_clusters(voxels, detector)
    drift_mm = clusters.origin_mm[:, 2]
    views, row = encoder.look(voxels, clusters, blur_variance(drift_mm * diffusion_error, detector), detector)
    seen = np.flatnonzero(np.diff(clusters.offsets))
    if not len(seen):
        raise InputError("no training track left a voxel over the detector's threshold")
    charge_e = ragged.sum_rows(clusters.offsets, clusters.points[:, 3]) + 1
    labels = (
        (voxels.truth.head_mm - clusters.origin_mm) / detector.pitch_mm,
        voxels.truth.direction / np.linalg.norm(voxels.truth.direction, axis=1, keepdims=True),
        np.log(voxels.truth.energy_keV / drift.nominal_energy_keV(detector, charge_e, drift_mm)),
    )
    event = np.argsort(row)
    return Examples(views, Labels._make(array[event].astype(np.float32) for array in labels), row[seen])


def fresh_examples(key: jax.Array, config: ConfigDict, encoder: Encoder, count: int, own: Tracks | None) -> Examples:
    """Returns new events, each with errors of gain and diffusion that the network is not told of."""
    draw_key, transport_key, readout_key = jax.random.split(key, 3)
    rng, data, detector = host_generator(draw_key), config.data, Detector(**config.detector)
    if own is None:
        tracks = simulate_tracks(transport_key, between_knots(rng, data.energy_knots_keV, count), step_mm=data.step_mm)
    else:
        tracks = reoriented(rng, own.select(rng.integers(len(own), size=count)))
    tracks = with_gain(tracks, rng.lognormal(0, data.gain_jitter, count))
    voxels = read_out(readout_key, tracks, between_knots(rng, data.drift_knots_mm, count), detector)
    return examples_of(voxels, detector, encoder, diffusion_error=rng.lognormal(0, data.diffusion_jitter, count))
