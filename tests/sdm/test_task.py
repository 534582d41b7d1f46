import contextlib
from fractions import Fraction

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from sdm_jax.data import mix, pipeline, prepare, sampling
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import registry
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.targets import camera_motion
from sdm_jax.sdm.task import SdmTask
from sdm_jax.training import loop, sharding
from sdm_jax.training.optimizer import Optimizer
from sdm_jax.training.step import Trainer, op_by_op
from tests.helpers import prepared, write_videos


def make_task(overrides, shape):
    config, store = prepared(overrides)
    tables = {store.table(name): share for name, share in shares(config).items()}
    streams = mix.make_streams(tables, config.data.kinds, config.data.frames)
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    mesh = Mesh(devices, sharding.AXES)
    return SdmTask(config, streams, mesh, prepare.open_backbone(config)), streams, mesh


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return {"data.root": str(tmp_path_factory.mktemp("data"))}


@pytest.mark.parametrize(("kinds", "slots"), [((2, 1, 1), True), ((3, 1, 1), False)])
def test_one_device_and_two_by_two_give_the_same_losses(root, kinds, slots):
    def losses(shape):
        task, _, mesh = make_task(root | {"batch_size": 16, "data.kinds": kinds}, shape)
        assert (task.learner.pattern is not None) == slots
        optimizer = Optimizer(3e-3, 6)
        trainer = loop.trainer_of(task, optimizer, mesh, 1)
        state, found = trainer.init(jax.random.key(0)), []
        with contextlib.closing(task.batches(range(6))) as batches:
            for batch in batches:
                state, outputs = trainer.step(state, batch, **optimizer.schedule)
                found += jax.device_get(outputs).values()
        norm = jax.jit(optax.tree.norm)(state.params)
        return [*found, *task.evaluate(state.params).values(), norm]

    np.testing.assert_allclose(losses((2, 2)), losses((1, 1)), rtol=1e-4)


def test_held_out_figures_are_weighted_as_the_mix_is(root, tmp_path):
    videos = write_videos(tmp_path, [7] * 5)
    overrides = {"data.videos": str(videos), "data.mix": "synthetic:1,videos:3"}
    task, streams, _ = make_task(root | overrides, (1, 1))
    figures = task.evaluate(op_by_op(task.init, jax.random.key(0)))

    def change(stream):  # There are fewer clips than a batch, so padding must not count.
        batch = pipeline.read_batch(sampling.held_out_windows(stream, 3, limit=8), 3)
        return np.mean(np.diff(batch.features(np.float32), axis=1) ** 2)

    scene, camera, both, own = map(change, streams)
    synthetic = (2 * scene + camera + both) / 4
    assert figures["held_out_no_change/synthetic"] == pytest.approx(synthetic, rel=1e-4)
    assert figures["held_out_no_change/videos"] == pytest.approx(own, rel=1e-4)
    assert figures["held_out_no_change"] == pytest.approx((synthetic + 3 * own) / 4, rel=1e-4)


def loss_and_gradients(overrides):
    task, _, mesh = make_task(overrides, (2, 1))
    accumulate = overrides.get("speed.accumulate", 1)
    trainer = Trainer(task.init, task.loss, optax.trace(0.0), mesh, accumulate)
    with contextlib.closing(task.batches(range(1))) as batches:
        state = trainer.init(jax.random.key(0))
        held_out = task.evaluate(state.params)
        state, outputs = trainer.step(state, next(batches), *task.constants)
    gradients = np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.optimizer)])
    return [float(outputs["loss"]), *held_out.values()], gradients


@pytest.fixture(scope="module")
def whole(root):
    """The results of the feature feed, with the batch in one piece."""
    return loss_and_gradients(root | {"batch_size": 16})


def test_accumulated_parts_give_the_whole_batchs_gradient(root, whole):
    parts = loss_and_gradients(root | {"batch_size": 16, "speed.accumulate": 2})
    assert parts[0][0] == pytest.approx(whole[0][0], rel=1e-5)
    np.testing.assert_allclose(parts[1], whole[1], rtol=1e-4, atol=1e-6)


def test_the_frames_feed_equals_the_feature_feed_up_to_quantisation(root, whole):
    frames = loss_and_gradients(root | {"batch_size": 16, "data.feed": "frames"})
    np.testing.assert_allclose(frames[0], whole[0], rtol=1e-3)
    assert 0 < np.linalg.norm(frames[1] - whole[1]) < 0.01 * np.linalg.norm(whole[1])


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
