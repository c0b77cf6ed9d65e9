"""Spots photons that began with pair production and left all their energy, so that they would pass for a line's.

Two 511 keV photons leave a pair's site, so its event is no single path and has no Compton cone; the search does not
model that. What gives it away is that the other sites add up to 1022 keV.
"""

import math

import numpy as np

from gammatpc_jax.sites import Sites
from gammatpc_jax.telescope.cross_sections import GRID_KEV, PAIR_THRESHOLD_KEV, photon_data
from trackjax import ragged

_LINE_WIDTH_KEV = 2.0  # The annihilating electron is not at rest.
_CONTAINED = 0.36  # How often both photons are absorbed, against a scattered one, in our transport in the default slab.


def pair_odds(sites: Sites) -> np.ndarray:
    """Returns `[events]`: by the energies alone, the pair's line over a Compton continuum that is taken as even."""
    assert sites.sigma_keV is not None
    odds, several = np.zeros(len(sites)), np.diff(sites.offsets) >= 3
    deposit_keV, variance_keV2 = sites.energy_keV, sites.sigma_keV**2
    total_keV, total_keV2 = (ragged.sum_rows(sites.offsets, values)[several] for values in (deposit_keV, variance_keV2))
    richest = ragged.argmax_rows(sites.offsets, deposit_keV)[several]  # The pair's, above 1533 keV.
    miss_keV = total_keV - deposit_keV[richest] - PAIR_THRESHOLD_KEV
    width_keV2 = np.maximum(total_keV2 - variance_keV2[richest], 0) + _LINE_WIDTH_KEV**2
    line_per_keV = np.exp(-(miss_keV**2) / (2 * width_keV2)) / np.sqrt(math.tau * width_keV2)
    per_scatter = np.interp(total_keV, GRID_KEV, photon_data()["pair"] / photon_data()["compton"])
    odds[several] = np.where(total_keV > PAIR_THRESHOLD_KEV, _CONTAINED * per_scatter * line_per_keV * total_keV, 0)
    return odds
