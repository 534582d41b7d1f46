import dataclasses

import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.scenes.synthetic.raycast import render_clip
from sdm_jax.scenes.synthetic.recipe import Body, RayCastScene, Shape

FRAMES, SIZE = 3, 112

# Each is 1 on the shape's surface, and less inside.
GAUGES = {
    Shape.SPHERE: lambda p: np.linalg.norm(p, axis=-1),
    Shape.CUBE: lambda p: np.abs(p).max(axis=-1),
    Shape.CYLINDER: lambda p: np.maximum(np.hypot(p[..., 0], p[..., 1]), np.abs(p[..., 2])),
    Shape.OCTAHEDRON: lambda p: np.abs(p).sum(axis=-1),
}


def unproject(depth, pose):
    """World points [H, W, 3] of the pixels' centres."""
    rows, columns = np.mgrid[:SIZE, :SIZE] + 0.5
    rays = np.stack([columns, rows, np.ones_like(rows)], axis=-1)
    rays = rays @ np.linalg.inv(recipe.intrinsics(SIZE)).T
    return (rays * depth[..., None]) @ pose[:3, :3].T + pose[:3, 3]


def look_up(clip, frame, points):
    """The depth of `points` [N, 3] in a frame, and its colour, depth and mask where they fall."""
    pose = clip.camera_to_world[frame]
    x, y, z = clip.intrinsics @ ((points - pose[:3, 3]) @ pose[:3, :3]).T
    layers = np.dstack([clip.frames[frame], clip.depth[frame], clip.mask[frame]]).astype(float)
    where = [y / z - 0.5, x / z - 0.5]
    found = np.array([ndimage.map_coordinates(c, where, order=1, cval=np.nan) for c in layers.T.mT])
    return z, found[:3].T, found[3], found[4]


def images(scene):
    clip = raycast.render_scene(scene, SIZE)
    return clip.frames, clip.depth, clip.mask


def from_above(shape, height=2.0):
    """A shape of half-side 1 under a camera at height 10 and a sun that is 45 degrees up."""
    pose = np.diag([1.0, -1.0, -1.0, 1.0])
    pose[2, 3] = 10
    body = Body(shape, 1.0, np.eye(3), np.array([1.0, 0, 0]), np.tile([0, 0, height], (FRAMES, 1)))
    light = np.array([-1, 0, 1]) / np.sqrt(2)
    return RayCastScene(
        Label.STATIC_CAMERA, np.tile(pose, (FRAMES, 1, 1)), body, light, texture_seed=0
    )


@pytest.mark.parametrize("shape", Shape)
def test_depth_and_mask_from_above_are_the_analytic_ones(shape):
    _, depth, mask = images(from_above(shape))
    y, x = np.abs(np.mgrid[:SIZE, :SIZE] + 0.5 - SIZE / 2) / (1.09 * SIZE)
    slope2 = x**2 + y**2
    root = np.sqrt(np.maximum(1 - 63 * slope2, 0))
    covered, expected = {
        Shape.SPHERE: (root > 0, (8 - root) / (1 + slope2)),
        Shape.CUBE: (7 * np.maximum(x, y) < 1, 7),
        Shape.CYLINDER: (49 * slope2 < 1, 7),
        Shape.OCTAHEDRON: (8 * (x + y) < 1, 7 / (1 - x - y)),
    }[shape]
    np.testing.assert_array_equal(mask[0], covered)
    np.testing.assert_allclose(depth[0], np.where(covered, expected, 10), atol=1e-3)


def test_every_pixel_lies_on_the_object_the_ground_or_the_dome():
    shapes, dome_pixels = set(), 0
    for index in range(24):
        scene = recipe.draw_scene("test", index, FRAMES, 2.0)
        body, (_, depths, masks) = scene.body, images(scene)
        shapes.add(body.shape)
        for t, (depth, mask) in enumerate(zip(depths, masks, strict=True)):
            points = unproject(depth, scene.camera_to_world[t])
            own = (points[mask] - body.positions[t]) @ body.rotation / body.half_side
            assert len(own) > 100
            np.testing.assert_allclose(GAUGES[body.shape](own), 1, atol=1e-3)
            on_ground = np.abs(points[..., 2]) < 1e-3
            on_dome = np.abs(np.linalg.norm(points, axis=-1) - 20) < 1e-3
            assert (on_ground | on_dome)[~mask].all()
            dome_pixels += on_dome.sum()
    assert shapes == set(Shape) and dome_pixels > 1000


@pytest.mark.parametrize("index", [0, 1, 4, 5, 8, 9])
def test_depth_and_poses_carry_the_background_onto_the_next_frame(index):
    clip = render_clip("train", index, FRAMES, SIZE, 2.0)
    assert not clip.mask.any() and np.isnan(clip.object_positions).all()
    points = unproject(clip.depth[0], clip.camera_to_world[0]).reshape(-1, 3)
    z, colour, depth, _ = look_up(clip, 1, points)
    error = np.nanmean(np.abs(colour - clip.frames[0].reshape(-1, 3)))
    unmoved = np.abs(clip.frames[1].astype(float) - clip.frames[0]).mean()
    assert error < min(3, unmoved / 2)
    assert np.nanquantile(np.abs(depth / z - 1), 0.95) < 2e-3


@pytest.mark.parametrize("index", range(6))
def test_the_object_moves_by_its_true_displacement(index):
    clip = render_clip("test", index, FRAMES, SIZE, 2.0)
    inner = ndimage.binary_erosion(clip.mask[0], iterations=2)
    points = unproject(clip.depth[0], clip.camera_to_world[0])[inner]
    step = clip.object_positions[1] - clip.object_positions[0]
    z, colour, depth, mask = look_up(clip, 1, points + step)
    assert np.nanmean(mask) > 0.98
    assert np.nanmedian(np.abs(depth - z)) < 0.005
    assert np.nanmedian(np.abs(colour - clip.frames[0][inner]).max(axis=-1)) < 1
    z, _, depth, _ = look_up(clip, 1, points)
    assert np.nanmedian(np.abs(depth - z)) > 0.02


def test_the_shadow_falls_away_from_the_sun_and_nothing_else_changes():
    scene = from_above(Shape.SPHERE, height=3.0)
    frames, depth, mask = images(scene)
    empty, _, _ = images(dataclasses.replace(scene, body=None))
    x, y, _ = unproject(depth[0], scene.camera_to_world[0]).transpose(2, 0, 1)
    ellipse = (x - 3) ** 2 / 2 + y**2
    ground = ~ndimage.binary_dilation(mask[0], np.ones((3, 3)))
    dark, lit = ground & (ellipse < 0.7), ground & (ellipse > 1)
    assert dark.sum() > 200
    np.testing.assert_allclose(frames[0][dark], 0.6 * empty[0][dark], atol=1)
    np.testing.assert_array_equal(frames[0][lit], empty[0][lit])


def test_the_object_is_shaded_by_its_normal_and_its_outline_is_smoothed():
    scene = from_above(Shape.SPHERE)
    frames, depth, mask = images(scene)
    inner = ndimage.binary_erosion(mask[0], iterations=2)
    normals = unproject(depth[0], scene.camera_to_world[0])[inner] - [0, 0, 2]
    expected = 255 * (0.68 + 0.32 * normals @ scene.light)
    np.testing.assert_allclose(frames[0][inner], expected[:, None] * [1, 0, 0], atol=1)
    # The object has no green, so any green on it has come from the ground.
    rim = mask[0] & ~ndimage.binary_erosion(mask[0])
    blended = mask[0] & (frames[0][..., 1] > 0)
    assert not (blended & inner).any() and blended.sum() > rim.sum() / 8


def test_the_texture_is_new_in_each_clip_and_does_not_repeat():
    scene = dataclasses.replace(from_above(Shape.SPHERE), body=None)
    poses = scene.camera_to_world.copy()
    poses[:, 2, 3] = 19
    scenes = (dataclasses.replace(scene, camera_to_world=poses, texture_seed=x) for x in (0, 1))
    views = [raycast.render_scene(x, SIZE).frames[0].mean(axis=-1) for x in scenes]
    assert min(view.std() for view in views) > 20
    assert abs(np.corrcoef(views[0].ravel(), views[1].ravel())[0, 1]) < 0.3
    spectrum = np.abs(np.fft.fft2(views[0] - views[0].mean())) ** 2
    likeness = np.fft.ifft2(spectrum).real
    assert max(likeness[20:-20].max(), likeness[:, 20:-20].max()) < 0.4 * likeness[0, 0]
