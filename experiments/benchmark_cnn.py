"""Times the paper's CNN here and in Keras, and our shipped model, on the same events, in events per CPU-second.

    pip install '.[keras]'
    python -m experiments.benchmark_cnn

Keras starts from dense images in memory and ends at three numbers. Ours start from voxel lists, and predictions end at
calibrated heads. Both get the same weights, and must agree before anything is timed.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np
from absl import app, flags, logging

import gammatpc_jax
from experiments.gammatpc_study.data import whole_images
from experiments.timing import cpu_seconds
from gammatpc_jax.config import get_config
from gammatpc_jax.reconstruction import cnn
from gammatpc_jax.reconstruction.convolutions import SIDE, Images
from gammatpc_jax.reconstruction.examples import examples_of
from trackjax.commands import enable_compilation_cache
from trackjax.report import as_text

_EVENTS = flags.DEFINE_integer("events", 1024, "1 MeV tracks at 50 mm, with noise throughout the image")
_BATCH_SIZE, _DROPOUT, _EPOCHS = 32, 0.05, 4


def _keras_cnn(variables: Any) -> Any:
    """Returns the paper's network with our weights."""
    layers, weights, params = keras.layers, [], variables["params"]
    network = keras.Sequential([keras.Input((SIDE, SIDE, SIDE, 1))])
    for number, channels in enumerate(cnn.CHANNELS, 1):
        network.add(layers.Conv3D(channels, 3, activation="relu"))
        if number < len(cnn.CHANNELS):
            network.add(layers.MaxPool3D())
        network.add(layers.BatchNormalization())
        network.add(layers.SpatialDropout3D(_DROPOUT))
        weights += [params["encoder"][f"block{number}"][name] for name in ("kernel", "bias", "scale", "shift")]
        weights += list(variables["batch_stats"]["encoder"][f"block{number}"]["moments"])
    for layer in (layers.GlobalAveragePooling3D(), layers.Dense(cnn.DENSE_WIDTH, activation="relu"), layers.Dense(3)):
        network.add(layer)
    dense, head = params["encoder"]["dense"], params["head"]
    network.set_weights([*weights, dense["kernel"], dense["bias"], head["readout"], head["bias"]])
    network.compile("adam", "mse")
    return network


def _dense(images: Images) -> np.ndarray:
    flat = np.zeros((len(images.voxel), SIDE**3 + 1), np.float32)  # Padding lands in the last column.
    np.put_along_axis(flat, np.asarray(images.voxel), np.asarray(images.value), axis=1)
    return flat[:, :-1].reshape(-1, SIDE, SIDE, SIDE, 1)


def _train(voxels: gammatpc_jax.Voxels, epochs: int) -> tuple[gammatpc_jax.Model, float]:
    config = get_config()
    config.model.update(encoder="cnn", head="squared", dropout=_DROPOUT)
    config.train.update(batch_size=_BATCH_SIZE, optimizer="adamw", steps=epochs * len(voxels) // _BATCH_SIZE)
    start_s = time.process_time()
    with tempfile.TemporaryDirectory() as workdir:
        return gammatpc_jax.train_model(config, Path(workdir), voxels)[0], time.process_time() - start_s


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    enable_compilation_cache()
    detector, count = gammatpc_jax.Detector(), _EVENTS.value
    voxels = whole_images(jax.random.key(0), np.full(count, 1000), 50.0, detector)
    # The difference between a long run and a short one leaves out start-up, as Keras' untimed first epoch does.
    for epochs in (1, 1 + _EPOCHS):
        _train(voxels, epochs)
    short_s, (model, long_s) = _train(voxels, 1)[1], _train(voxels, 1 + _EPOCHS)

    views, labels, rows = examples_of(voxels, detector, cnn.PaperCNN())
    images, targets = _dense(views.content)[rows], (labels.head - views.anchor[:, 0])[rows]
    theirs, heads = _keras_cnn(model.variables), model.predict(voxels)
    assert voxels.truth is not None
    their_heads_mm = (theirs.predict(images, verbose=0) - targets) * detector.pitch_mm + voxels.truth.head_mm
    apart_mm = np.abs(their_heads_mm - heads.head_mm)[heads.status != "no_signal"].max()
    if not apart_mm < 1e-3:
        raise SystemExit(f"the two networks differ by {apart_mm} mm")

    shipped = gammatpc_jax.load_model()
    keras_predict_s = cpu_seconds(lambda: theirs.predict(images, _BATCH_SIZE, verbose=0), repeats=3)
    keras_train_s = cpu_seconds(lambda: theirs.fit(images, targets, _BATCH_SIZE, verbose=0).epoch, repeats=2)
    timings_s = {
        "CNN, training": ((long_s - short_s) / _EPOCHS, keras_train_s),
        "CNN, prediction": (cpu_seconds(lambda: model.predict(voxels)), keras_predict_s),
        "shipped model, prediction": (cpu_seconds(lambda: shipped.predict(voxels)), keras_predict_s),
    }
    table = [
        {
            "job": job,
            "ours": f"{count / ours:,.0f}",
            "CNN in Keras": f"{count / peer:,.0f}",
            "ratio": f"{peer / ours:.1f}x",
        }
        for job, (ours, peer) in timings_s.items()
    ]
    print(f"\nEvents per CPU-second. The two CNNs' heads agree to {apart_mm:.1e} mm.\n{as_text(table)}")


if __name__ == "__main__":
    app.run(main)
