import csv
import json
import struct

import jax
import numpy as np
import pytest
from google.protobuf import empty_pb2, unknown_fields

from tests.core.regression import SLOPES, fit, kernel, settings, short_settings
from trackjax import workdirs
from trackjax.errors import InputError


def fields(message):
    """Decodes a protocol buffer with no schema, and so with no help from the library that wrote it."""
    return [(f.field_number, f.data) for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))]


def scalars(event_file):
    """Yields step, tag and value, by TFRecord's framing and the field numbers of TensorBoard's Event and Summary."""
    content = event_file.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = dict(fields(content[12 : 12 + length])), content[16 + length :]
        for value in (dict(fields(value)) for _, value in fields(event.get(5, b""))):
            yield event[2], value[1].decode(), np.uint32(value[2]).view(np.float32)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_it_finds_known_slopes_and_a_resumed_run_repeats_an_unbroken_one(tmp_path, optimizer):
    config = settings(optimizer=optimizer, checkpoint_every_s=0.0, learning_rate=0.2)
    unbroken = fit(tmp_path / "unbroken", config)
    np.testing.assert_allclose(kernel(unbroken), SLOPES, atol=0.02)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", config, stop_at=150)
    resumed = fit(tmp_path / "broken", config, stop_at=50)  # Step 50 is not run again.
    np.testing.assert_array_equal(kernel(resumed), kernel(unbroken))
    assert resumed.history == unbroken.history


def test_the_curves_hold_each_step_once_after_a_resume(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, short_settings(), stop_at=5)
    with pytest.raises(KeyboardInterrupt):  # Step 8 is logged, but not saved.
        fit(tmp_path, short_settings(checkpoint_every_s=1e9), stop_at=9)
    assert [step for step, _, _ in scalars(*tmp_path.glob("*tfevents*"))] == [4, 4, 8, 8]
    history = fit(tmp_path, short_settings()).history
    expected = [(row["step"], name, np.float32(row[name])) for row in history for name in ("bias", "loss")]
    assert sorted(scalars(*tmp_path.glob("*tfevents*"))) == expected and len(history) == 3
    table = csv.DictReader((tmp_path / "history.csv").read_text().splitlines())
    assert [{name: float(cell) for name, cell in row.items()} for row in table] == history
    record = json.loads((tmp_path / "config.json").read_text())
    assert record["config"] == short_settings().to_dict() and record["versions"]["jax"] == jax.__version__


def test_a_workdir_refuses_other_settings_and_a_second_writer(tmp_path):
    with workdirs.claim(tmp_path, settings()), pytest.raises(InputError, match="another run"):
        fit(tmp_path, settings())
    fit(tmp_path, short_settings())  # The first run left nothing to lose.
    with pytest.raises(InputError, match=r"train.learning_rate \(0.1 then, 0.5 now\), train.steps \(12 then, 9 now\)"):
        fit(tmp_path, short_settings(steps=9, learning_rate=0.5))


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(InputError, match="diverged by step 8"):
        fit(tmp_path / "poisoned", short_settings(), poison_at=5)
    assert [path.name for path in (tmp_path / "poisoned" / "checkpoints").iterdir()] == ["4"]
    resumed = fit(tmp_path / "poisoned", short_settings(), stop_at=3)
    np.testing.assert_array_equal(kernel(resumed), kernel(fit(tmp_path / "clean", short_settings())))


def test_a_run_that_saved_nothing_gives_way_to_other_settings(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        fit(tmp_path, short_settings(checkpoint_every_s=1e9), poison_at=5)
    (tmp_path / ".0123abcd.history.csv").write_text("half")
    (tmp_path / "checkpoints" / "4.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "checkpoints" / "4.orbax-checkpoint-tmp" / "half").touch()
    fit(tmp_path, short_settings(steps=4))
    assert not list(tmp_path.glob("*.history.csv")) and not list(tmp_path.rglob("*-tmp*"))


def test_a_damaged_checkpoint_is_named(tmp_path):
    fit(tmp_path, short_settings())
    (tmp_path / "checkpoints" / "12" / "state" / "manifest.ocdbt").write_text("damage")
    with pytest.raises(InputError, match=r"12 cannot be read(.|\n)*delete that folder"):
        fit(tmp_path, short_settings())


def test_an_ensemble_is_its_members_trained_apart_however_many_run_at_once(tmp_path):
    kernels = [
        kernel(fit(tmp_path / str(n), settings(members_at_once=n, learning_rate=0.2), members=3)) for n in (0, 1, 2)
    ]
    np.testing.assert_allclose(kernels[0], [SLOPES, 2 * SLOPES, 3 * SLOPES], atol=0.03)
    np.testing.assert_allclose(kernels[1:], [kernels[0]] * 2, atol=1e-3)
