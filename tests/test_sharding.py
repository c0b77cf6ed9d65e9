from tests.core.processes import run_python

ON_TWO_DEVICES = """
import sys, jax, numpy as np
import acts_nav_jax as nav, gammatpc_jax as tpc
from acts_nav_jax.navigators import loop
from gammatpc_jax.response import readout
from gammatpc_jax.telescope import flight, photons
from gammatpc_jax.transport import simulation
from tests.acts_nav import detectors

simulation._TRACKS_PER_CHUNK = photons._PHOTONS_PER_CHUNK = loop.QUEUE_TRACKS = 4
readout._VOXELS_PER_CHUNK = 4 * 30**3
key, folder = jax.random.key(0), sys.argv[1]

def on_both_as_on_one(module, name, run):
    kernel, used = getattr(module, name), set()

    def noting(*arguments):
        result = kernel(*arguments)
        used.add(jax.tree.leaves(result)[0].device.id)
        return result

    setattr(module, name, noting)
    with jax.default_device(jax.devices()[0]):
        on_one = run()
    assert used == {0}, name
    on_both = run()
    assert used == {0, 1}, name
    np.testing.assert_equal(jax.tree.leaves(on_both), jax.tree.leaves(on_one))
    return on_both

def read_out_file():
    tpc.read_out_file(key, f"{folder}/tracks.h5", f"{folder}/voxels.h5", drift_mm=10.0)
    return tpc.read_voxels(f"{folder}/voxels.h5")

tracks = on_both_as_on_one(simulation, "advance", lambda: tpc.simulate_tracks(key, np.full(10, 30.0)))
tpc.write_tracks(f"{folder}/tracks.h5", tracks)
on_both_as_on_one(readout, "_read_box_batch", lambda: tpc.read_out(key, tracks, 10.0))
on_both_as_on_one(readout, "_read_box_batch", read_out_file)
on_both_as_on_one(flight, "advance", lambda: tpc.simulate_photons(key, tpc.Source(662, 30, 0), 10))
navigator = nav.Navigator(detectors.telescope_along_x(), nav.constant_field())
start = np.ones((10, 3)), np.tile([1.0, 0, 0], (10, 1)), np.ones(10)
material = nav.Material(key)
hits = on_both_as_on_one(loop, "follow", lambda: navigator.navigate(*start, method="oracle", material=material))
assert np.diff(hits.offsets).min() >= 6
"""


def test_simulation_and_navigation_use_every_device_and_match_one(tmp_path):
    run_python(ON_TWO_DEVICES, tmp_path, JAX_NUM_CPU_DEVICES="2", XLA_FLAGS="--xla_backend_optimization_level=0")
