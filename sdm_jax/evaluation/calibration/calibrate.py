"""Fits a trained run's readouts: networks if the model has matching, and linear probes if not."""

import copy
import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data import prepare
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import world
from sdm_jax.data.store import Table
from sdm_jax.evaluation.calibration import examples, network, simulated
from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.evaluation.probemotion.evaluate import Evaluator
from sdm_jax.evaluation.probemotion.tasks import registry
from sdm_jax.sdm import loading
from sdm_jax.sdm.probes import networks
from sdm_jax.sdm.probes import saved as probe_results
from sdm_jax.sdm.probes.linear import ROTATIONS, TRANSLATIONS, WORLD, describe_columns
from sdm_jax.sdm.readout import Network, Readout
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training import hosts

SOURCE = "world_readouts"  # A run that does not train on the world stores the scenes by this name.
VALIDATION_FRACTION = 1 / 8
# These fractions of a batch are rendered scenes, simulated scenes and simulated flat pictures.
CAMERA_FRACTIONS = (2 / 16, 13 / 16, 1 / 16)
OBJECT_STEPS = 1 / 8  # The object's readout has fewer examples, so gets this fraction of the steps.
LINEAR_CLIPS = 4  # Linear probes start from nothing, so they get this many times as many clips.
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
    if run.probes:
        return
    log.info("Fitting the readouts of step %d", run.step)
    config = copy.deepcopy(config)
    trains_on_world = "world" in shares(config) and config.data.feed == "features"
    config.data.feed = "features"
    if run.config.model.matching:
        _, earlier = networks.restore(workdir)
        table = _scenes(config, run, trains_on_world)
        networks.save(workdir, run.digest, _fit_networks(config, run, table, earlier))
    else:
        _fit_probes(config, run, workdir)


def _scenes(config: ConfigDict, run: Encoder, trains_on_world: bool) -> Table:
    """Returns the stored features of the natural scenes to fit on, extracting them if needed."""
    if trains_on_world and config.data.world.validation_clips:
        source = world.from_config(config)
    else:
        counts = dict(clips=config.readouts.clips, validation_clips=config.readouts.test_clips)
        config.data.world.update(counts, frames=config.data.frames)
        source = dataclasses.replace(world.from_config(config), name=SOURCE)
    return prepare.prepare(config, [source], run.backbone, run.projection).table(source.name)


def _fit_networks(
    config: ConfigDict, run: Encoder, table: Table, earlier: dict[str, Readout]
) -> dict[str, Readout]:
    """Fits the camera's and the object's readout.

    Each starts from an earlier readout, such as that of `init_from`, if there is one.
    """
    options = config.readouts
    clips = np.flatnonzero(~table.held_out)[: options.clips]
    splits = np.split(clips, [round(len(clips) * (1 - VALIDATION_FRACTION))])
    splits.append(np.flatnonzero(table.held_out)[: options.test_clips])
    train, validation, test = (examples.from_store(run.model, run.params, table, x) for x in splits)

    readouts = {}
    steps_by_subject = dict(camera=options.steps, object=int(options.steps * OBJECT_STEPS))
    for subject, steps in steps_by_subject.items():
        pools = [(train[subject], 1.0)]
        if subject == "camera" and options.simulated:
            size = (options.simulated, run.model.width, table.store.patches)
            scenes = simulated.camera_examples(*size)
            pictures = simulated.picture_examples(*size)
            pools = list(zip((train[subject], scenes, pictures), CAMERA_FRACTIONS, strict=True))
        pools = [(pool.with_mirror_images(subject), fraction) for pool, fraction in pools]
        if subject in earlier and earlier[subject].network:
            start, rate = earlier[subject].tensors, network.REFIT_RATE
        else:
            start, rate = network.init_network(subject, train[subject], config.seed), network.RATE
        fitted = network.fit(start, pools, validation[subject], max(steps, 1), rate)
        readouts[subject] = _scored_readout(subject, fitted, test[subject])
    return readouts


def _scored_readout(of: str, fitted: Network, test: Examples) -> Readout:
    """Wraps a fitted network as a readout, whose description holds its errors on test clips."""
    shapes = {name: list(x.shape) for name, x in fitted.items()}
    about = dict(of=of, task=f"world_{of}", fitted_on=WORLD, **MEANINGS[of], network=shapes)
    readout = Readout.take(dict(fitted), "", about)
    names = [f"{of}_{name}" for name in (*TRANSLATIONS, *ROTATIONS)[: test.motion.shape[1]]]
    columns = describe_columns(names, test.motion, readout(test.tokens))
    mse = float(np.mean([column["mse"] for column in columns]))
    log.info("The %s's readout has an MSE of %.2f on test clips; 1 is chance.", of, mse)
    about |= dict(validated_mse=mse, columns=columns, epipolar=of == "camera")
    return dataclasses.replace(readout, about=about)


def _fit_probes(config: ConfigDict, run: Encoder, workdir: Path) -> None:
    """Does what `sdm probe` does for the two ray-cast tasks, on fewer and shorter clips."""
    options = config.readouts
    counts = dict(clips=LINEAR_CLIPS * options.clips, test_clips=options.test_clips)
    config.probe.synthetic.update(counts, frames=config.data.frames)
    config.probe.update(frames=(), descriptors="", scr4tch="")
    evaluate = Evaluator(config, run, workdir, extract=False)
    for task in ("synthetic_camera", "synthetic_object"):
        probe_results.save(workdir, run.step, evaluate(registry.build(task, config)), run.digest)
