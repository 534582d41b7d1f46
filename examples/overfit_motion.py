"""Shows why the Gaussians of `scr4tch_quick` do not move, by adding one difficulty at a time.

    python examples/overfit_motion.py

Every row has the true cameras and depth of ray-cast clips, and trains only how the Gaussians move,
on the error of their render. docs/scr4tch-results.md gives the table that this prints.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sdm_jax.config import load_config, process
from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.scr4tch import patches, poses, scene, synthetic
from sdm_jax.scr4tch.learner import Learner
from sdm_jax.scr4tch.model import DIAGONAL, MASK_BIAS, Network
from sdm_jax.scr4tch.parts import Parts

CONFIG = load_config("scr4tch_quick")
LEARNER, SIZE = Learner.of(CONFIG), CONFIG.features.image_size
CONTEXTS, UNIT = np.array([0, 2]), 4  # The model's depths start near 2, and the scenes' are near 8.
OPTIMISER = optax.adam(CONFIG.learning_rate)


class Setting(NamedTuple):
    head: bool = True  # The deformation head predicts the moves. Otherwise they are free numbers.
    times: bool = False  # The bootstrap predicts the times. Otherwise they are -1, 0 and 1.
    gate: bool = False  # The masks have their initial value everywhere. Otherwise they are true.


def clip(split: str, number: int) -> dict[str, Any]:
    """Renders three frames of a scene with a moving object, in the middle camera's axes."""
    true = synthetic.render_clip(split, number + number // 3 + 1, 3, SIZE)
    path = np.linalg.inv(true.camera_to_world[1]) @ true.camera_to_world
    path[:, :3, 3] /= UNIT
    cameras = [poses.camera(x, true.intrinsics[0, 0] / SIZE) for x in path]
    share = np.clip((UNIT / true.depth[CONTEXTS] - 0.01) / 0.99, 1e-3, 0.999)
    return dict(
        frames=true.frames / np.float32(255),
        masks=true.mask,
        cameras=jax.tree.map(lambda *x: np.stack(x), *cameras),
        outputs=np.float32(np.log(share / (1 - share))[..., None] * np.eye(12)[0]),
    )


def render(params: Any, setting: Setting, clip: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """Returns each view's render at its own time, and the times."""
    net, parts, frames = Network(LEARNER.model, params["network"]), Parts(), clip["frames"]
    splits = patches.split_patches(jnp.asarray(DIAGONAL), net.model.side)
    latents = net.bootstrap(frames, jnp.array(1), splits)
    latents = latents._replace(
        times=jnp.where(setting.times, latents.times, np.float32([-1, 0, 1])),
        mask_logits=jnp.where(setting.gate, MASK_BIAS, jnp.where(clip["masks"], 10.0, -10.0)),
    )
    features, _ = scene.lift(net, parts, frames, net.encode_cameras(clip["cameras"]))
    predicted = scene.deform(net, parts, features, latents, jnp.array(net.model.motion_tokens))
    free = params["moves"] - params["moves"][CONTEXTS, np.arange(2)]
    moves = jnp.where(setting.head, predicted, free * clip["masks"][CONTEXTS, ..., None])

    def draw(move: jax.Array, camera: Any) -> jax.Array:
        placed = scene.place(clip["outputs"], frames[CONTEXTS], clip["cameras"].at(CONTEXTS), move)
        return LEARNER.objective.rasterise(placed, camera).over(scene.backdrop(frames[CONTEXTS]))

    return jax.vmap(draw)(moves, clip["cameras"]), latents.times


@jax.jit
def step(params: Any, state: Any, setting: Setting, clip: dict[str, Any]) -> tuple[Any, ...]:
    """Takes one step of training. Also returns the result of `render` from before it."""

    def loss(params: Any) -> tuple[jax.Array, Any]:
        images, times = render(params, setting, clip)
        return jnp.square(images - clip["frames"]).mean(), (images, times)

    gradient, rendered = jax.grad(loss, has_aux=True)(params)
    updates, state = OPTIMISER.update(gradient, state)
    return optax.apply_updates(params, updates), state, rendered


def trial(setting: Setting, train: list[Any], test: list[Any], steps: int) -> np.ndarray:
    """Returns the gain in PSNR on the movers of the `test` clips, and the range of their times."""
    first = dict(network=LEARNER.init(jax.random.key(0)), moves=jnp.zeros((3, 2, SIZE, SIZE, 7)))
    params, state = first, OPTIMISER.init(first)
    for i in range(steps):
        params, state, _ = step(params, state, setting, train[i % len(train)])
    rows = []
    for x in test:
        (before, _), (after, times) = (step(p, state, setting, x)[2] for p in (first, params))
        movers = x["frames"][x["masks"]][None]
        psnr = [metrics.psnr(np.asarray(y)[x["masks"]][None], movers) for y in (before, after)]
        rows.append([psnr[1] - psnr[0], np.ptp(times)])
    return np.mean(rows, axis=0)


def main(steps: int, clips: int) -> None:
    process.set_up(CONFIG)
    print("| Setting | Gain on the movers, dB | Range of the times |\n|---|---|---|")
    unseen = [clip("validation", i) for i in range(32)]
    for name, setting in {
        "One clip, with free moves": Setting(head=False),
        "One clip, with the deformation head": Setting(),
        "One clip, with learned times too": Setting(times=True),
        "One clip, with untrained masks too": Setting(times=True, gate=True),
    }.items():
        gain, times = np.mean([trial(setting, [x], [x], steps) for x in unseen[:3]], axis=0)
        print(f"| {name} | {gain:.1f} | {times:.2f} |", flush=True)
    train = [clip("train", i) for i in range(clips)]
    for name, setting in {"true": Setting(), "learned": Setting(times=True)}.items():
        gain, times = trial(setting, train, unseen, clips)
        print(f"| Unseen clips, with {name} times | {gain:.1f} | {times:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of training on one clip")
    parser.add_argument("--clips", type=int, default=3_000, help="of which each is seen once")
    main(**vars(parser.parse_args()))
