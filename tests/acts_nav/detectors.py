"""Small detectors that are unlike the generic one, and tracks to try in them."""

import numpy as np
from scipy.spatial.transform import Rotation

import acts_nav_jax as nav
from trackjax import tables

TYPE_NUMBERS = {"Cylinder": 1, "Disc": 3, "Ellipse": 4, "Rectangle": 6, "Trapezoid": 7, "Annulus": 11}
FACING_X = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]])


def build(surfaces, **options):
    """Takes rows of (shape, center, rotation, bounds)."""
    shape, center, rotation, bounds = zip(*surfaces, strict=True)
    ids = [(200 << 56) | (2 << 36) | (number + 1) << 8 for number in range(len(surfaces))]
    bounds = [np.pad(np.array(values, float), (0, 7 - len(values))) for values in bounds]
    options = {"thickness": 0.3} | options
    return nav.make_geometry(geometry_id=ids, shape=shape, center=center, rotation=rotation, bounds=bounds, **options)


def discs_and_cylinders():
    cylinders = [("Cylinder", (0, 0, 0), np.eye(3), (r, 400, np.pi, 0)) for r in (40, 90, 160, 250, 350, 480)]
    discs = [("Disc", (0, 0, z), np.eye(3), (30, 480, np.pi, 0)) for z in (-900, -650, -450, 450, 650, 900)]
    wedges = [
        ("Annulus", (0, 0, 550 + i % 2), np.eye(3), (100, 300, -0.3, 0.25, phi, 8, -5))
        for i, phi in enumerate(np.linspace(-3, 3, 12))
    ]
    return build(cylinders + discs + wedges)


def telescope_along_x():
    tiles = [(x, y, z) for x in range(50, 400, 60) for y in range(-80, 81, 40) for z in range(-80, 81, 40)]
    return build([("Rectangle", center, FACING_X, (-21, -21, 21, 21)) for center in tiles])


def jumble(seed, count=120):
    """Every shape, at random places and angles, through one another."""
    rng = np.random.default_rng(seed)

    def surface():
        a, b, c = rng.uniform(10, 90, 3)
        phi, half_phi = rng.uniform(-3, 3), rng.choice([np.pi, rng.uniform(0.2, 3)])
        shape, bounds = [
            ("Rectangle", (-a, -b, c, b / 2)),
            ("Trapezoid", (a, b, c, phi)),
            ("Disc", (a, a + b, half_phi, phi)),
            ("Annulus", (a, a + b, -half_phi / 2, half_phi / 3, phi, c / 10, -b / 10)),
            ("Cylinder", (a, b, half_phi, phi)),
        ][rng.integers(5)]
        return shape, rng.uniform(-300, 300, 3), Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), bounds

    return build([surface() for _ in range(count)])


def particles(seed, count, *, spread_mm=100.0, min_gev=0.03, max_gev=20.0):
    """Isotropic, from anywhere; every tenth is neutral."""
    rng = np.random.default_rng(seed)
    direction = rng.normal(size=(count, 3))
    qop = rng.choice([-1, 1], count) / np.exp(rng.uniform(np.log(min_gev), np.log(max_gev), count))
    qop[::10] = 0
    return rng.uniform(-spread_mm, spread_mm, (count, 3)), direction / np.linalg.norm(direction, axis=1)[:, None], qop


def write_detectors_csv(path, geometry, **changes):
    columns = {"geometry_id": geometry.geometry_id, "bounds_type": [TYPE_NUMBERS[shape] for shape in geometry.shape]}
    columns |= dict(zip(("cx", "cy", "cz"), geometry.center.T, strict=True))
    columns |= {f"rot_{a}{b}": geometry.rotation[:, i, j] for i, a in enumerate("xyz") for j, b in enumerate("uvw")}
    columns |= {f"bound_param{i}": values for i, values in enumerate(geometry.bounds.T)}
    columns |= {"module_t": geometry.thickness, "module_id": np.arange(len(geometry)) + 1}
    tables.write_table(path, columns | changes)
    return path
