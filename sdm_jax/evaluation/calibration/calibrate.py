"""Fits a run's readouts, which turn its tokens into a table of motion, on natural scenes."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data import prepare
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import procedural
from sdm_jax.evaluation.calibration import examples, network
from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.sdm import loading, ridge, run_readouts
from sdm_jax.sdm.readout import Readout, own_motion
from sdm_jax.sdm.run_readouts import ROTATIONS, TRANSLATIONS, WORLD, describe_columns
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training import hosts

VALIDATION_FRACTION = 1 / 8
# These fractions of a batch are rendered scenes, simulated scenes and simulated flat pictures.
CAMERA_FRACTIONS = (2 / 16, 13 / 16, 1 / 16)
OBJECT_STEPS = 1 / 8  # The object's readout has fewer examples, so gets this fraction of the steps.
MEANINGS = dict(
    camera=dict(
        axes="the camera's in the earlier frame",
        unit="the distance to the scene; a zoom counts as a step forward",
    ),
    object=dict(
        axes="the camera's in the later frame",
        unit="the frame's longer side, and for forward the distance to the object",
    ),
)

log = logging.getLogger(__name__)


def after_training(config: ConfigDict, workdir: Path) -> None:
    """Calibrates a finished run, if its config asks for that or its parent model had readouts."""
    if not hosts.is_first():
        return
    if not (config.readouts.fit or loading.read_run(workdir).get("had_readouts")):
        return
    if jax.process_count() == 1:
        calibrate(config, workdir)
    else:  # The other processes would give up waiting for this one.
        log.info("To fit the readouts, run the same command once more, in one process.")


def calibrate(config: ConfigDict, workdir: Path) -> None:
    """Fits and saves readouts for the run's newest weights, unless they have some already.

    Args:
        config: The run's config, whose `readouts` section sets the numbers of clips and steps.
        workdir: The run's folder.
    """
    run = loading.load_run(workdir)
    if any(readout.about["fitted_on"] == WORLD for readout in run.probes.values()):
        return
    log.info("Fitting the readouts of step %d", run.step)
    _, earlier = run_readouts.restore(workdir)
    train, validation, test = _scenes(config, run)
    readouts = {}
    for of, meaning in MEANINGS.items():
        about = dict(of=of, task=f"world_{of}", fitted_on=WORLD, **meaning)
        if run.config.model.matching:
            readout = _network(config, run, train[of], validation[of], about, earlier.get(of))
        else:
            readout = _linear(train[of], validation[of], about)
        readouts[of] = _scored(readout, test[of])
    run_readouts.save(workdir, run.digest, readouts)


def _scenes(config: ConfigDict, run: Encoder) -> list[dict[str, Examples]]:
    """Returns examples to fit on, to validate on and to test on.

    A run that has stored the features of natural scenes uses those. Others render some.
    """
    options, data = config.readouts, config.data
    if "world" in shares(config) and data.feed == "features" and data.world.validation_clips:
        source = procedural.world(config)
        table = prepare.prepare(config, [source], run.backbone, run.projection).table(source.name)
        read, counts = examples.stored(table), [x.count for x in source.splits]
    else:
        read, counts = examples.rendered(run), [options.clips, options.test_clips]
    clips, tests = np.minimum(counts, [options.clips, options.test_clips]).tolist()
    fitted = round(clips * (1 - VALIDATION_FRACTION))
    parts = ("train", range(fitted)), ("train", range(fitted, clips)), ("validation", range(tests))
    return [examples.of_scenes(run.model, run.params, read, *part) for part in parts]


def _linear(train: Examples, validation: Examples, about: dict[str, Any]) -> Readout:
    """Fits a linear readout, which reads learned tokens as well as a network does."""

    def target(motion: np.ndarray) -> np.ndarray:
        """A linear readout of the camera gives the inverse of its motion, in radians."""
        to_radians = np.array([1, 1, 1, *np.radians([1, 1, 1])])
        return own_motion(motion * to_radians) * to_radians if about["of"] == "camera" else motion

    held_out = validation.tokens, target(validation.motion)
    return Readout(*ridge.affine_map(train.tokens, target(train.motion), held_out), about)


def _network(
    config: ConfigDict,
    run: Encoder,
    train: Examples,
    validation: Examples,
    about: dict[str, Any],
    earlier: Readout | None,
) -> Readout:
    """Fits a network to tokens that are fields. It starts from that of `init_from`, if any."""
    options, of = config.readouts, about["of"]
    pools = [(train, 1.0)]
    if of == "camera" and options.simulated:
        size = (options.simulated, run.model.width, math.prod(run.model.grid))
        kinds = (train, examples.camera_examples(*size), examples.picture_examples(*size))
        pools = list(zip(kinds, CAMERA_FRACTIONS, strict=True))
    pools = [(pool.with_mirror_images(of), fraction) for pool, fraction in pools]
    if earlier and earlier.network:
        start, rate = earlier.tensors, network.REFIT_RATE
    else:
        start, rate = network.init_network(of, train, config.seed), network.RATE
    steps = options.steps if of == "camera" else max(int(options.steps * OBJECT_STEPS), 1)
    fitted = network.fit(start, pools, validation, steps, rate)
    shapes = {name: list(x.shape) for name, x in fitted.items()}
    return Readout.take(fitted, "", about | dict(network=shapes))


def _scored(readout: Readout, test: Examples) -> Readout:
    """Returns the readout with its errors on test clips in its description."""
    of = readout.about["of"]
    names = [f"{of}_{name}" for name in (*TRANSLATIONS, *ROTATIONS)[: test.motion.shape[1]]]
    columns = describe_columns(names, test.motion, readout(test.tokens))
    mse = float(np.mean([column["mse"] for column in columns]))
    log.info("The %s's readout has an MSE of %.2f on test clips; 1 is chance.", of, mse)
    epipolar = of == "camera" and bool(readout.network)  # Only that token is the camera's field.
    scores = dict(validated_mse=mse, columns=columns, epipolar=epipolar)
    return dataclasses.replace(readout, about=readout.about | scores)
