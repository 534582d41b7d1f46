"""Times extraction and whole training, as the commands run them, on a few ray-cast clips."""

import copy
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.data import prepare
from sdm_jax.data.feeds import store_folder
from sdm_jax.data.shares import planned_labels
from sdm_jax.data.sources import registry
from sdm_jax.data.store import Store
from sdm_jax.labels import Label
from sdm_jax.performance import timing
from sdm_jax.training.metrics import read_metrics

CPU_CLIPS, ACCELERATOR_CLIPS = 8, 512
CPU_STEPS, ACCELERATOR_STEPS = 1, 20  # One timing covers this many steps.


def bench_extraction(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measures frames per second from clip files to committed shards, in a new store each round."""
    config = _ray_cast_config(config, scratch)
    sources, backbone = registry.training_sources(config), prepare.open_backbone(config)
    prepare.extract(config, sources, backbone)  # This untimed run renders and compiles.
    store, names = Store.open(store_folder(config)), itertools.count()

    def extract() -> None:
        config.data.store = f"timed-{next(names)}"
        prepare.extract(config, sources, backbone, store.projection)

    seconds = [timing.Job(extract).seconds() for _ in range(rounds)]
    return timing.rate("frames", int(store.table("synthetic").frames.sum()), seconds)


def bench_training(
    config: ConfigDict, rounds: int, scratch: Path, train: Callable[[ConfigDict, Path], Any]
) -> dict[str, Any]:
    """Runs `train`, and returns its clips per second and the fraction of time it waited for data.

    Both come from the rows that the run logs, without those of compiling and of warming up.
    """
    config = _ray_cast_config(config, scratch)
    steps = CPU_STEPS if jax.default_backend() == "cpu" else ACCELERATOR_STEPS
    total = (rounds + 1) * steps
    config.update(steps=total, log_every=steps, eval_every=total, checkpoint_every=total)
    config.update(profile_steps=(), wandb="")
    train(config, scratch / "run")
    rows = read_metrics(scratch / "run")[-rounds:]
    seconds = [config.batch_size / row["clips_per_s"] for row in rows]
    waited = sum(row["data_wait"] for row in rows) / sum(seconds)
    return timing.rate("clips", config.batch_size, seconds) | dict(data_wait_share=waited)


def _ray_cast_config(config: ConfigDict, scratch: Path) -> ConfigDict:
    """Copies a config so that all clips are ray-cast, with the same labels in the same slots."""
    labels, config = planned_labels(config), copy.deepcopy(config)
    config.data.update(root=str(scratch / "data"), mix="synthetic", videos="", stream=False)
    config.data.kinds = tuple(labels.count(label) for label in Label)
    clips = CPU_CLIPS if jax.default_backend() == "cpu" else ACCELERATOR_CLIPS
    config.data.synthetic.update(clips=clips, validation_clips=0, frames=config.data.frames)
    return config
