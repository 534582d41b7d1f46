import contextlib
import functools
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from sdm_jax.data import mix, pipeline, prepare
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import registry
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.targets import camera_motion
from sdm_jax.sdm.task import SdmTask
from sdm_jax.training import loop, sharding
from sdm_jax.training.optimizer import Optimizer
from sdm_jax.training.step import op_by_op
from tests.helpers import HALF_MODEL, prepared, write_videos


def make_task(overrides, shape):
    config, store = prepared(overrides)
    tables = {store.table(name): share for name, share in shares(config).items()}
    streams = mix.make_streams(tables, config.data.kinds, config.data.frames)
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    mesh = Mesh(devices, sharding.AXES)
    return SdmTask(config, streams, mesh, prepare.open_backbone(config)), streams, mesh


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return {"data.root": str(tmp_path_factory.mktemp("data"))} | HALF_MODEL


class Trained(NamedTuple):
    slots: bool  # whether the step knew each slot's label
    first: list  # the first loss, and the held-out figures before it
    figures: list  # six steps' losses and norms, then the held-out figures and the weights' norm
    gradient: np.ndarray  # of the first step


@pytest.fixture(scope="module")
def trained(root):
    @functools.cache
    def train(shape, **overrides):
        task, _, mesh = make_task(root | {"batch_size": 16} | overrides, shape)
        optimizer = Optimizer(3e-3, 6)
        trainer = loop.trainer_of(task, optimizer, mesh, overrides.get("speed.accumulate", 1))
        state, found, gradients = trainer.init(jax.random.key(0)), [], []
        held_out = task.evaluate(state.params).values()
        with contextlib.closing(task.batches(range(6))) as batches:
            for batch in batches:
                state, outputs = trainer.step(state, batch, *task.constants, **optimizer.schedule)
                found += [float(outputs[x]) for x in ("loss", "gradient_norm")]
                # Adam's first mean is a tenth of the gradient, which was clipped to norm 1.
                gradients.append(10 * found[1] * flat(optax.tree.get(state.optimizer, "mu")))
        found += [*task.evaluate(state.params).values(), np.linalg.norm(flat(state.params))]
        return Trained(task.learner.pattern is not None, [found[0], *held_out], found, gradients[0])

    return train


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.device_get(jax.tree.leaves(tree))])


@pytest.mark.parametrize(("kinds", "slots"), [((2, 1, 1), True), ((3, 1, 1), False)])
def test_one_device_and_two_by_two_give_the_same_losses(trained, kinds, slots):
    one, four = (trained(shape, **{"data.kinds": kinds}) for shape in [(1, 1), (2, 2)])
    assert one.slots == four.slots == slots
    np.testing.assert_allclose(four.figures, one.figures, rtol=1e-4)


def test_accumulated_parts_give_the_whole_batchs_gradient(trained):
    whole = trained((1, 1), **{"data.kinds": (2, 1, 1)})
    parts = trained((2, 1), **{"speed.accumulate": 2})
    assert parts.first[0] == pytest.approx(whole.first[0], rel=1e-5)
    np.testing.assert_allclose(parts.gradient, whole.gradient, rtol=1e-4, atol=1e-6)


def test_the_frames_feed_equals_the_feature_feed_up_to_quantisation(trained):
    features = trained((1, 1), **{"data.kinds": (2, 1, 1)})
    frames = trained((1, 1), **{"data.feed": "frames"})
    np.testing.assert_allclose(frames.first, features.first, rtol=1e-3)
    gap = np.linalg.norm(frames.gradient - features.gradient)
    assert 0 < gap < 0.01 * np.linalg.norm(features.gradient)


def test_held_out_figures_are_weighted_as_the_mix_is(root, tmp_path):
    videos = write_videos(tmp_path, [7] * 5)
    overrides = {"data.videos": str(videos), "data.mix": "synthetic:1,videos:3"}
    task, streams, _ = make_task(root | overrides, (1, 1))
    figures = task.evaluate(op_by_op(task.init, jax.random.key(0)))

    def change(stream):  # There are fewer clips than a batch, so padding must not count.
        batch = pipeline.read_batch(mix.held_out_windows(stream, 3, limit=8), 3)
        return np.mean(np.diff(batch.features(np.float32), axis=1) ** 2)

    scene, camera, both, own = map(change, streams)
    synthetic = (2 * scene + camera + both) / 4
    assert figures["held_out_no_change/synthetic"] == pytest.approx(synthetic, rel=1e-4)
    assert figures["held_out_no_change/videos"] == pytest.approx(own, rel=1e-4)
    assert figures["held_out_no_change"] == pytest.approx((synthetic + 3 * own) / 4, rel=1e-4)


def test_the_probe_pairs_each_clips_tokens_with_its_own_motion(root, monkeypatch):
    """The tokens are replaced by the true motion, found from the features that were read."""
    config, store = prepared(root)
    table, (source,) = store.table("synthetic"), registry.training_sources(config)
    streams = mix.make_streams({table: Fraction(1)}, config.data.kinds, config.data.frames)
    mesh = sharding.make_mesh(1, config.batch_size)
    task = SdmTask(config, streams, mesh, prepare.open_backbone(config), [source])
    names = {table.read(i)[0][0].tobytes(): name for i, name in enumerate(table.names)}

    def motion(codes):
        split, index = names[codes[0].tobytes()].split("/")
        scene = recipe.draw_scene(split, int(index), 4, config.features.fps)
        cameras = scene.camera_to_world
        return [camera_motion(cameras[t], cameras[t + 1]) for t in range(2)]

    def diagnose(params, batch):
        primary = np.array(list(map(motion, np.asarray(batch.codes))))
        return dict(loss=np.zeros(len(primary)), primary=primary, residual=0 * primary)

    monkeypatch.setattr(task, "_diagnose", diagnose)
    figures = task.evaluate(None)
    assert figures["probe_camera_primary"] < 0.01 and figures["probe_camera_residual"] > 0.2
    assert len(figures) == 5


@pytest.mark.parametrize(
    ("step", "shuffled", "probe", "warnings"),
    [(20_000, 0.501, 0.3, 1), (20_000, 0.6, 0.95, 1), (20_000, 0.6, 0.3, 0), (2_000, 0.5, 1.0, 0)],
)
def test_a_run_past_the_plateau_says_once_that_it_is_not_learning(
    root, caplog, step, shuffled, probe, warnings
):
    task, *_ = make_task(root, (1, 1))
    metrics = dict(held_out_loss=0.5, held_out_shuffled=shuffled, probe_camera_primary=probe)
    for later in (0, 1_000):
        task.review(step + later, metrics | dict(probe_object_primary=1.0))
    assert caplog.text.count("does not seem to learn") == warnings
