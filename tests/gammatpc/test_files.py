import dataclasses
import os
import pickle

import h5py
import jax
import numpy as np
import pytest

from gammatpc_jax import Detector, read_out, read_tracks, read_voxels, simulate_tracks, write_tracks, write_voxels
from gammatpc_jax.events import arrays_of
from gammatpc_jax.io.voxels import voxels_writer
from trackjax import ragged
from trackjax.errors import InputError

TRUTH = {"origin": np.array([0.1, 0, 0]), "initial_direction": np.array([0, 0, 1.0]), "track_energy": np.float64(100)}


@pytest.fixture(scope="module")
def tracks():
    return simulate_tracks(jax.random.key(0), np.linspace(200, 600, 12))


def save_penelope(stem, content):
    np.savez(f"{stem}.npz", r=np.array([[0.1, 0.1], [0, 0], [0, 5e-5]]), num_e=np.array([1000, 2000]))
    stem.with_suffix(".pickle").write_bytes(pickle.dumps(content))


def test_tracks_and_voxels_come_back_whole_from_hdf5(tmp_path, tracks):
    write_tracks(tmp_path / "tracks.h5", tracks)
    np.testing.assert_equal(arrays_of(read_tracks(tmp_path / "tracks.h5")), arrays_of(tracks))
    voxels = read_out(jax.random.key(0), tracks, 30.0, Detector(noise_e=20.0, recombination="box"))
    write_voxels(tmp_path / "voxels.h5", voxels)
    loaded = read_voxels(tmp_path / "voxels.h5")
    np.testing.assert_equal(arrays_of(loaded) | arrays_of(loaded.truth), arrays_of(voxels) | arrays_of(voxels.truth))
    assert loaded.detector == voxels.detector


def test_shuffled_tables_give_the_same_events_with_their_truth(tmp_path, tracks):
    voxels, rng = read_out(jax.random.key(0), tracks, 30.0), np.random.default_rng(0)
    with voxels_writer(tmp_path / "voxels.csv", None, truth=tmp_path / "truth.csv") as append:
        append(voxels)
    for path in tmp_path.iterdir():
        header, *rows = path.read_text().splitlines()
        path.write_text("\n".join([header, *rng.permutation(rows)]))
    loaded = read_voxels(tmp_path / "voxels.csv", tmp_path / "truth.csv")
    assert loaded.event.tolist() == [str(event) for event in range(12)]
    np.testing.assert_allclose(loaded.truth.head_mm, voxels.truth.head_mm, atol=1e-6)
    np.testing.assert_allclose(*(ragged.sum_rows(v.offsets, v.xyz_mm * v.charge_e[:, None]) for v in (loaded, voxels)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"xyz_mm": t.xyz_mm + 100}, "where its head must be"),
        (lambda t: {"offsets": t.offsets[::-1]}, "offsets must be"),
        (lambda t: {"edep_keV": t.edep_keV * np.nan}, "edep_keV has a NaN"),
        (lambda t: {"edep_keV": -t.edep_keV}, "edep_keV is negative"),
        (lambda t: {"direction": t.direction[:, :2]}, "direction must be numbers of shape"),
    ],
)
def test_bad_tracks_are_refused(tmp_path, tracks, change, message):
    write_tracks(tmp_path / "tracks.h5", dataclasses.replace(tracks, **change(tracks)))
    with pytest.raises(InputError, match=message):
        read_tracks(tmp_path / "tracks.h5")


def test_penelope_tracks_are_in_metres_with_their_charge_already_counted(tmp_path):
    save_penelope(tmp_path / "Track", {"truth": TRUTH})
    np.savez(tmp_path / "Track.c.npz", r=np.zeros((3, 1)), num_e=np.array([3000]))
    tracks = read_tracks(tmp_path)
    np.testing.assert_allclose(tracks.xyz_mm, [[0, 0, 0], [0, 0, 0.05]], atol=1e-6)
    voxels = read_out(jax.random.key(0), tracks, 10.0, noise=False)
    assert voxels.charge_e.sum() == pytest.approx(3000 * np.exp(-10 / 11594), rel=1e-3)


def test_the_groups_penelope_files_open_one_or_all(reference):
    tracks = read_tracks(reference / "penelope")
    assert tracks.energy_keV.tolist() == [300] * 4 + [1000] * 4
    last = read_tracks(sorted((reference / "penelope/E0000300").glob("*.npz"))[-1])
    np.testing.assert_array_equal(last.xyz_mm, tracks.select(np.array([3])).xyz_mm)
    np.testing.assert_allclose(ragged.sum_rows(tracks.offsets, tracks.electrons) / tracks.energy_keV, 29.5, rtol=0.05)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save_penelope(tmp_path / "Track", {"truth": TRUTH, "meta": MakesAFolder()})
    with pytest.raises(InputError, match="only plain data is allowed"):
        read_tracks(tmp_path / "Track.npz")
    assert not (tmp_path / "made").exists()


def test_penelope_files_that_are_not_an_electrons_track_are_refused(tmp_path):
    save_penelope(tmp_path / "Track", {"truth": TRUTH, "meta": {"initial_particle": "photons"}})
    with pytest.raises(InputError, match="only electron tracks"):
        read_tracks(tmp_path)
    (tmp_path / "Track.pickle").unlink()
    with pytest.raises(InputError, match=r"Track\.pickle is missing"):
        read_tracks(tmp_path)
    (tmp_path / "Track.npz").write_text("not an archive")
    with pytest.raises(InputError, match="not a PENELOPE track"):
        read_tracks(tmp_path)


def test_another_programs_hdf5_needs_only_the_arrays(tmp_path, tracks):
    voxels = read_out(jax.random.key(0), tracks, 50.0)
    with h5py.File(tmp_path / "theirs.h5", "w") as file:
        file.attrs.update(version="2.0", metadata="run 7")
        file.update(arrays_of(voxels))
        file.create_group("truth").update(arrays_of(voxels.truth) | {"seed": np.arange(3)})
    np.testing.assert_array_equal(read_voxels(tmp_path / "theirs.h5").truth.head_mm, voxels.truth.head_mm)


def test_deposits_in_mev_are_refused(tmp_path, tracks):
    write_tracks(tmp_path / "t.h5", dataclasses.replace(tracks, edep_keV=tracks.edep_keV / 1000))
    with pytest.raises(InputError, match="give both in keV"):
        read_tracks(tmp_path / "t.h5")


@pytest.mark.parametrize("energy_keV", [100.0, 3000.0])
def test_tracks_in_centimetres_are_refused(tmp_path, energy_keV):
    tracks = simulate_tracks(jax.random.key(0), np.full(9, energy_keV))
    write_tracks(tmp_path / "mm.h5", tracks)
    assert len(read_tracks(tmp_path / "mm.h5")) == 9
    write_tracks(tmp_path / "cm.h5", dataclasses.replace(tracks, xyz_mm=tracks.xyz_mm / 10))
    with pytest.raises(InputError, match="in cm or in metres"):
        read_tracks(tmp_path / "cm.h5")
