"""Fits a run's readouts, which turn its tokens into a table of motion, on natural scenes."""

import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape
from sdm_jax.data import prepare
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import procedural
from sdm_jax.evaluation.calibration import examples, network, simulated
from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.sdm import loading, run_readouts
from sdm_jax.sdm.readout import Network, Readout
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
    if any(readout.network for readout in run.probes.values()):
        return
    log.info("Fitting the readouts of step %d", run.step)
    _, earlier = run_readouts.restore(workdir)
    run_readouts.save(workdir, run.digest, _fit_networks(config, run, earlier))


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


def _fit_networks(
    config: ConfigDict, run: Encoder, earlier: dict[str, Readout]
) -> dict[str, Readout]:
    """Fits the camera's and the object's readout.

    Each starts from an earlier readout, such as that of `init_from`, if there is one.
    """
    options, matching = config.readouts, run.config.model.matching
    train, validation, test = _scenes(config, run)

    readouts = {}
    steps_by_subject = dict(camera=options.steps, object=int(options.steps * OBJECT_STEPS))
    for subject, steps in steps_by_subject.items():
        pools = [(train[subject], 1.0)]
        if matching and subject == "camera" and options.simulated:
            patches, _ = map_shape(run.config.features, run.backbone.vit)
            size = (options.simulated, run.model.width, patches)
            scenes = simulated.camera_examples(*size)
            pictures = simulated.picture_examples(*size)
            pools = list(zip((train[subject], scenes, pictures), CAMERA_FRACTIONS, strict=True))
        if matching:  # Only a field's coefficients can be mirrored.
            pools = [(pool.with_mirror_images(subject), fraction) for pool, fraction in pools]
        if subject in earlier and earlier[subject].network:
            start, rate = earlier[subject].tensors, network.REFIT_RATE
        else:
            start = network.init_network(subject, train[subject], config.seed, matching)
            rate = network.RATE
        fitted = network.fit(start, pools, validation[subject], max(steps, 1), rate)
        epipolar = matching and subject == "camera"  # Only its token is the camera's field.
        readouts[subject] = _scored_readout(subject, fitted, test[subject], epipolar)
    return readouts


def _scored_readout(of: str, fitted: Network, test: Examples, epipolar: bool) -> Readout:
    """Wraps a fitted network as a readout, whose description holds its errors on test clips."""
    shapes = {name: list(x.shape) for name, x in fitted.items()}
    about = dict(of=of, task=f"world_{of}", fitted_on=WORLD, **MEANINGS[of], network=shapes)
    readout = Readout.take(dict(fitted), "", about)
    names = [f"{of}_{name}" for name in (*TRANSLATIONS, *ROTATIONS)[: test.motion.shape[1]]]
    columns = describe_columns(names, test.motion, readout(test.tokens))
    mse = float(np.mean([column["mse"] for column in columns]))
    log.info("The %s's readout has an MSE of %.2f on test clips; 1 is chance.", of, mse)
    scores = dict(validated_mse=mse, columns=columns, epipolar=epipolar)
    return dataclasses.replace(readout, about=about | scores)
