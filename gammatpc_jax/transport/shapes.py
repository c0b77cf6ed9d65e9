"""The statistics by which sets of tracks are compared between transport codes."""

import numpy as np

from gammatpc_jax.events import Tracks
from trackjax import ragged


def shape_statistics(tracks: Tracks) -> dict[str, float]:
    """Returns means over simulated tracks, but for the gyration's median. Photons' deposits are left out."""
    assert tracks.path_mm is not None and tracks.end_mm is not None and tracks.n_delta_10keV is not None
    assert tracks.brems_keV is not None and tracks.fluorescence_keV is not None
    weight = np.where(tracks.from_photon, 0.0, tracks.edep_keV)[:, None].astype(np.float64)
    total = ragged.sum_rows(tracks.offsets, weight)
    centroid_mm = ragged.sum_rows(tracks.offsets, weight * tracks.xyz_mm) / total
    variance_mm2 = ragged.sum_rows(tracks.offsets, weight * tracks.xyz_mm**2) / total - centroid_mm**2
    statistics = {
        "path_mm": tracks.path_mm.mean(),
        "path_std_mm": tracks.path_mm.std(),
        "end_to_end_mm": np.linalg.norm(tracks.end_mm, axis=1).mean(),
        "projected_depth_mm": (tracks.end_mm * tracks.direction).sum(axis=1).mean(),
        "centroid_distance_mm": np.linalg.norm(centroid_mm, axis=1).mean(),
        "gyration_median_mm": np.sqrt(np.median(variance_mm2.sum(axis=1))),
        "n_delta_10keV": tracks.n_delta_10keV.mean(),
        "photon_fraction": ((tracks.brems_keV + tracks.fluorescence_keV) / tracks.energy_keV).mean(),
    }
    return {name: float(value) for name, value in statistics.items()}
