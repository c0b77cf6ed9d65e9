"""Random particles."""

import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.tracks import Particles, make_particles
from trackjax.errors import InputError


def shoot(rng: np.random.Generator, count: int, gun: ConfigDict, *, soft_fraction: float = 0.0) -> Particles:
    """Returns particles of either charge, flat in pT, eta and phi as `config.particles` says.

    A `soft_fraction` of them is flat in log pT instead, which fills in the few strongly bent tracks of a flat spectrum.
    """
    if not np.isfinite(np.hstack(gun.values())).all():
        raise InputError("every value in config.particles must be finite")
    if not 0 < gun.min_pt_gev <= gun.max_pt_gev or gun.min_eta > gun.max_eta or gun.min_phi > gun.max_phi:
        raise InputError("config.particles needs a pT above 0, and each minimum at or below its maximum")
    if len(gun.vertex_mm) != 3 or len(gun.vertex_sigma_mm) != 3 or min(gun.vertex_sigma_mm) < 0:
        raise InputError("particles.vertex_mm and particles.vertex_sigma_mm are three numbers each, no sigma below 0")
    flat_gev = rng.uniform(gun.min_pt_gev, gun.max_pt_gev, count)
    soft_gev = np.exp(rng.uniform(np.log(gun.min_pt_gev), np.log(gun.max_pt_gev), count))
    pt_gev = np.where(rng.random(count) < soft_fraction, soft_gev, flat_gev)
    eta, phi = rng.uniform(gun.min_eta, gun.max_eta, count), rng.uniform(gun.min_phi, gun.max_phi, count)
    return make_particles(
        rng.normal(gun.vertex_mm, gun.vertex_sigma_mm, (count, 3)),
        np.column_stack([np.cos(phi), np.sin(phi), np.sinh(eta)]),
        rng.choice([-1.0, 1.0], count) / (pt_gev * np.cosh(eta)),
    )
