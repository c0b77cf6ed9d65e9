"""revan's classic sequencing: the order in which the angles by geometry best match those by energy."""

import itertools

import jax
import numpy as np

from gammatpc_jax.telescope.cross_sections import attenuation_per_mm
from gammatpc_jax.telescope.likelihood import Energy, klein_nishina_per_mm_keV, scatter_into
from gammatpc_jax.telescope.pointing import cos_scatter
from gammatpc_jax.transport.argon import ELECTRON_MASS_KEV

MOST_SITES = 9  # Every order is scored.
_ORDERS_PER_BLOCK = 2**16
_REVAN_ELECTRON_KEV = 511.044  # 45 eV too heavy, which shows in the smallest scores.


def _by_energy(before_keV: np.ndarray, after_keV: np.ndarray) -> np.ndarray:
    return 1 - (1 - cos_scatter(before_keV, after_keV)) * _REVAN_ELECTRON_KEV / ELECTRON_MASS_KEV


def _scores(xyz_mm: np.ndarray, energy_keV: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Returns `[events, orders]`, the mean squared difference of the two cosines over the interior sites."""
    steps_mm = xyz_mm[:, None] - xyz_mm[:, :, None]
    units = steps_mm / np.maximum(np.linalg.norm(steps_mm, axis=-1, keepdims=True), 1e-30)
    by_geometry = np.einsum("eijx,ejkx->eijk", units, units)[:, orders[:, :-2], orders[:, 1:-1], orders[:, 2:]]
    remaining_keV = np.cumsum(energy_keV[:, orders[:, ::-1]], axis=-1)[..., ::-1]
    return np.mean((_by_energy(remaining_keV[..., 1:-1], remaining_keV[..., 2:]) - by_geometry) ** 2, axis=-1)


def best_orders(xyz_mm: np.ndarray, energy_keV: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For events of equally many sites, three or more, returns the best order of each and the two lowest scores."""
    orders = np.array(list(itertools.permutations(range(energy_keV.shape[1]))))
    size = max(_ORDERS_PER_BLOCK // len(orders), 1)
    best, lowest = [], []
    for start in range(0, len(xyz_mm), size):
        scores = _scores(xyz_mm[start : start + size], energy_keV[start : start + size], orders)
        best.append(orders[scores.argmin(axis=1)])
        lowest.append(np.partition(scores, 1, axis=1)[:, :2].copy())
    return np.concatenate(best), np.concatenate(lowest)


@jax.jit
def _scattered_then_absorbed(first_keV: jax.Array, second_keV: jax.Array) -> jax.Array:
    """Klein-Nishina per solid angle, times argon's photoabsorption."""
    scatter = scatter_into(Energy(second_keV, 0), Energy(first_keV, 0))
    return klein_nishina_per_mm_keV(scatter, scatter.cosine) * second_keV**2 * attenuation_per_mm(second_keV).photo


def two_site_orders(energy_keV: np.ndarray, *, keep_ambiguous: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order that kinematics allows, or -1, and each order's share of Klein-Nishina times photoabsorption.

    As in revan, the shares are 0 and 1 if only one order is possible.
    """
    total_keV, second_keV = energy_keV.sum(axis=1, keepdims=True), energy_keV[:, ::-1]
    cosine = _by_energy(total_keV, second_keV)
    possible = cosine >= -1
    weight = np.where(possible, np.asarray(_scattered_then_absorbed(energy_keV, second_keV), np.float64), 0)
    ambiguous, accepted = possible.all(axis=1), possible.any(axis=1)
    share = weight.max(axis=1) / np.maximum(weight.sum(axis=1), 1e-300) * ambiguous
    orders = np.where(weight[:, :1] >= weight[:, 1:], [0, 1], [1, 0])
    orders[~accepted | (ambiguous & (not keep_ambiguous))] = -1
    return orders, np.column_stack([share, 1 - share])
