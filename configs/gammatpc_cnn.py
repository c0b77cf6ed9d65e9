"""The paper's CNN, trained over the telescope's whole range of energy and drift, for `gammatpc telescope --compare`.

    gammatpc train --config=configs/gammatpc_cnn.py:VARIANT --workdir=runs/VARIANT

    cnn_deterministic  with squared error
    cnn_evidential     with the paper's tuned evidential loss

Each sees 192,000 fresh events, in eight CPU-minutes. The paper's saw 22,000 events 200 and 1,500 times.
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults
from trackjax.errors import InputError

_HEADS = {"cnn_deterministic": "squared", "cnn_evidential": "evidential"}


def get_config(variant: str = "cnn_deterministic") -> ConfigDict:
    if variant not in _HEADS:
        raise InputError(f"there is no variant {variant!r}; choose {' or '.join(_HEADS)}")
    config = defaults.get_config()
    config.model.update(encoder="cnn", head=_HEADS[variant], dropout=0.05)
    config.train.update(steps=6000, batch_size=32, optimizer="adamw", learning_rate=3e-3, weight_decay=0.0)
    return config
