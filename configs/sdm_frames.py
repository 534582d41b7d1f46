"""Trains the model of `sdm.py` on hosts without terabytes of fast disk.

It stores frames, which take a sixteenth of the space of features, and runs the frozen backbone
inside the training step, which costs 1.8 times the FLOPs. `sdm plan` says which feed suits a disk.

    python -m sdm_jax.main --config configs/sdm_frames.py
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("sdm")
    config.data.feed = "frames"
    config.features.dtype = "bfloat16"
    return config
