import numpy as np
import pytest

import acts_nav_jax as nav
from acts_nav_jax import streaming, workflow
from acts_nav_jax.io.tracks import write_tracks
from tests.acts_nav import detectors
from tests.acts_nav.conftest import small_config
from trackjax import streams, tables
from trackjax.errors import InputError


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "QUEUE_TRACKS", 7)
    monkeypatch.setattr(streaming, "_PARTICLE_LIMIT", streams.Limit(items=10))
    monkeypatch.setattr(workflow, "_BATCH_TRACKS", 10)
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 100)


@pytest.fixture(scope="module")
def navigator():
    return nav.Navigator(detectors.telescope_along_x(), nav.constant_field())


@pytest.fixture(scope="module")
def config():
    config = small_config("graph")
    config.material.scattering = True
    return config


def write_particles(path, px):
    rows = [f"0,1,1,{value},0,0,1" for value in px]
    path.write_text("\n".join(["vx,vy,vz,px,py,pz,q", *rows]))


def test_simulated_chunks_are_fresh_and_scatter_as_one_run(config, navigator):
    counts = streaming.simulate_file(config, navigator, 25, "tracks.h5")
    (start, hits), _, settings = nav.read_tracks("tracks.h5")
    assert counts == (25, len(hits.qop)) and len(np.unique(start.qop)) == 25
    whole = workflow.navigate(config, navigator, start)
    np.testing.assert_equal((*hits[:2], settings["material"]), (*whole.tracks.hits[:2], whole.settings["material"]))
    np.testing.assert_allclose(hits.position_mm, whole.tracks.hits.position_mm, atol=1e-4)
    streaming.navigate_file(config, navigator, "tracks.h5", "hits.csv")
    table = tables.read_table("hits.csv", {"track": int, "y_mm": float})
    np.testing.assert_array_equal(table["track"], hits.track)
    np.testing.assert_allclose(table["y_mm"], hits.position_mm[:, 1], atol=1e-4)


def test_equal_particles_scatter_differently_in_every_chunk(tmp_path, config, navigator):
    write_particles(tmp_path / "same.csv", [1] * 20)
    streaming.navigate_file(config, navigator, "same.csv", "tracks.h5")
    hits = nav.read_tracks("tracks.h5").tracks.hits
    assert len(np.unique(hits.position_mm[hits.offsets[1:] - 1], axis=0)) == 20


def test_a_late_fault_is_named_by_its_track_and_leaves_nothing(tmp_path, config, navigator):
    write_particles(tmp_path / "bad.csv", [1] * 17 + [0])
    stored = workflow.simulate(config, navigator, 20)
    stored.tracks.start.direction[17] = 0
    write_tracks("bad.h5", stored)
    for particles, out in (("bad.csv", "out.h5"), ("bad.h5", "out.csv")):
        with pytest.raises(InputError, match="track 17 has a direction or momentum that is zero"):
            streaming.navigate_file(config, navigator, particles, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "bad.h5"]
