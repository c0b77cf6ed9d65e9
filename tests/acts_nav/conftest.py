import functools

import pytest

import acts_nav_jax as nav
from acts_nav_jax import workflow
from acts_nav_jax.config import get_config
from tests.acts_nav import detectors


@pytest.fixture(scope="session")
def shipped():
    return nav.load_navigator()


@pytest.fixture(scope="session")
def acts_files(reference):
    return reference / "acts"


def small_config(kind):
    """For a beam along x, into `detectors.telescope_along_x`."""
    config = get_config()
    config.particles.update(min_eta=-0.3, max_eta=0.3, min_phi=-0.3, max_phi=0.3, min_pt_gev=1.0)
    config.particles.update(vertex_mm=(-150.0, 0.0, 0.0), vertex_sigma_mm=(1.0, 1.0, 15.0))
    config.data.network_tracks = 5000
    config.model.update(kind=kind, vertex_split=(4, 1, 2), layers=2, units=32, bfloat16=kind == "score")
    config.train.update(steps=500, batch_size=8 if kind == "recurrent" else 128, optimizer="adamw")
    config.embedding.train.update(steps=200, batch_size=512)
    return config


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Trains a kind of ranker when it is first asked for."""

    @functools.cache
    def train(kind):
        folder = tmp_path_factory.mktemp(kind)
        workflow.train(small_config(kind), folder, nav.Navigator(detectors.telescope_along_x(), nav.constant_field()))
        return folder

    return train


@pytest.fixture(scope="session")
def small(small_folder):
    return functools.cache(lambda kind: nav.load_navigator(small_folder(kind)))
