import dataclasses

import jax
import numpy as np
import pytest

import gammatpc_jax as lib
from gammatpc_jax import streaming
from gammatpc_jax.response import readout
from gammatpc_jax.transport import simulation
from trackjax import streams, tables
from trackjax.errors import InputError

KEY = jax.random.key(3)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    np.testing.assert_equal(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(simulation, "_TRACKS_PER_CHUNK", 8)
    monkeypatch.setattr(readout, "_VOXELS_PER_CHUNK", 8 * 30**3)
    monkeypatch.setattr(streaming, "_VOXEL_LIMIT", streams.Limit(items=8))


@pytest.fixture
def tracks():
    return lib.simulate_tracks(KEY, np.repeat([150.0, 200.0], 10))


@pytest.fixture
def voxels(tracks):
    return lib.read_out(KEY, tracks)


@pytest.fixture(scope="module")
def model():
    return lib.load_model()


def test_files_hold_what_the_calls_in_memory_return(tracks, voxels):
    assert lib.simulate_file(KEY, [150, 200], "tracks.h5", tracks=10) == 20
    assert_same(lib.read_tracks("tracks.h5"), tracks)
    assert len(np.unique(tracks.direction, axis=0)) == len(np.unique(tracks.path_mm)) == 20
    assert lib.read_out_file(KEY, "tracks.h5", "voxels.h5") == (20, len(voxels.charge_e))
    assert_same(lib.read_voxels("voxels.h5"), voxels)
    lib.read_out_file(KEY, "tracks.h5", "voxels.csv.gz", truth="truth.csv")
    table = lib.read_voxels("voxels.csv.gz", "truth.csv")
    np.testing.assert_equal((table.offsets, table.xyz_mm), (voxels.offsets, voxels.xyz_mm))
    np.testing.assert_allclose(table.truth.head_mm, voxels.truth.head_mm, atol=1e-6)


def test_chunks_cut_by_their_rows_get_random_numbers_of_their_own(monkeypatch, tracks):
    monkeypatch.setattr(streaming, "_MOST_DEPOSITS", 1)
    lib.write_tracks("tracks.h5", tracks.select(np.zeros(4, int)))
    lib.read_out_file(KEY, "tracks.h5", "voxels.h5")
    voxels = lib.read_voxels("voxels.h5")
    assert voxels.event.tolist() == [0, 1, 2, 3] and len(np.unique(voxels.truth.head_mm)) == 12
    assert len(set(np.diff(voxels.offsets))) > 2  # Mostly noise hits, whose count one stream would repeat.


@pytest.mark.parametrize("split", [False, True])
def test_heads_in_chunks_are_those_of_the_whole(model, voxels, split):
    lib.write_voxels("voxels.h5", voxels)
    whole = model.predict(voxels, split=split)
    assert lib.predict_file(model, "voxels.h5", "heads.h5", split=split).total() == len(whole)
    heads = lib.read_heads("heads.h5")
    np.testing.assert_equal((heads.event, heads.status), (whole.event, whole.status))
    np.testing.assert_allclose(heads.mixture.mean_mm, whole.mixture.mean_mm, atol=1e-4)
    lib.predict_file(model, "voxels.h5", "heads.csv", split=split)
    head_x_mm = tables.read_table("heads.csv", {"head_x_mm": float})["head_x_mm"]
    np.testing.assert_allclose(head_x_mm, whole.head_mm[:, 0], atol=1e-4)


def test_a_shuffled_table_is_grouped_across_its_blocks(monkeypatch, voxels):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 2000)
    rows = np.random.default_rng(0).permutation(len(voxels.charge_e))
    event = np.repeat(voxels.event, np.diff(voxels.offsets))
    xyz_mm = dict(zip(("x_mm", "y_mm", "z_mm"), voxels.xyz_mm[rows].T, strict=True))
    tables.write_table("voxels.csv", {"event": event[rows], "charge_e": rows, **xyz_mm})
    loaded = lib.read_voxels("voxels.csv")
    own_rows = loaded.charge_e.astype(int)
    assert loaded.event.tolist() == [str(number) for number in range(20)]
    np.testing.assert_equal((loaded.offsets, event[own_rows]), (voxels.offsets, event))
    np.testing.assert_array_equal(loaded.xyz_mm, voxels.xyz_mm[own_rows])


@pytest.mark.parametrize("out", ["out.h5", "out.csv"])
def test_a_late_fault_is_named_by_its_place_in_the_file_and_leaves_nothing(tmp_path, model, tracks, voxels, out):
    tracks.xyz_mm[tracks.offsets[18] :] += 50
    lib.write_tracks("far.h5", tracks)
    with pytest.raises(InputError, match=r"^far\.h5: track 18 comes no nearer"):
        lib.read_out_file(KEY, "far.h5", out, truth="truth.csv")
    voxels.charge_e[-2] = np.nan
    lib.write_voxels("nan.h5", voxels)
    with pytest.raises(InputError, match=f"charge_e has a NaN or an infinity in row {len(voxels.charge_e) - 2}$"):
        lib.predict_file(model, "nan.h5", out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["far.h5", "nan.h5"]


def test_an_unnamed_detector_is_judged_even_if_the_first_chunk_tells_nothing(model, voxels):
    offsets = np.pad(voxels.offsets, (8, 0))
    coarse = dataclasses.replace(voxels, offsets=offsets, event=np.arange(28), detector=None, truth=None)
    lib.write_voxels("coarse.h5", dataclasses.replace(coarse, xyz_mm=2 * coarse.xyz_mm))
    with pytest.raises(InputError, match="the voxels are 1 mm apart"):
        lib.predict_file(model, "coarse.h5", "heads.csv")
