import csv
import io

import numpy as np
import pytest

from sdm_jax.embedding import motion
from sdm_jax.scenes import targets
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.sdm import run_readouts
from tests.models import probed


@pytest.mark.parametrize("moving", ["camera", "object"])
@pytest.mark.parametrize("step", [-0.8, 0.8])
def test_right_is_positive_in_the_table(moving, step):
    """With a perfect probe, against where the object goes in the rendered picture."""
    cameras = recipe.look_at(np.array([[0.0, -9, 4]] * 2))
    positions, right = np.array([recipe.LOOK_AT] * 2), cameras[0, :3, 0]
    (cameras[1, :3, 3] if moving == "camera" else positions[1])[:] += step * right
    body = recipe.Body(recipe.Shape.SPHERE, 1.0, np.eye(3), np.ones(3), positions)
    masks = raycast.render_scene(recipe.RayCastScene(2, cameras, body, np.eye(3)[2], 0), 32).mask
    before, after = (np.nonzero(mask)[1].mean() for mask in masks)

    truth = dict(
        camera=targets.camera_motion(*cameras),
        object=targets.object_motion(positions[1] - positions[0], cameras[1]),
    )
    probes = run_readouts.choose(
        [probed(f"synthetic_{of}", np.eye(len(x) + 1, len(x)), x[None]) for of, x in truth.items()]
    )
    motions = {of: probe(truth[of][None]) for of, probe in probes.items()}
    table = motion.table(
        "a", motions | dict(times=np.arange(2)), {of: x.about for of, x in probes.items()}
    )
    (row,) = csv.DictReader(io.StringIO(table.decode("utf-8-sig")))
    assert float(row[f"{moving}_right"]) == pytest.approx(step)
    # A camera that steps right sends the object to the left of its picture.
    assert np.sign(after - before) == np.sign(step) * (-1 if moving == "camera" else 1)
