"""Kubric's files without Blender, and small assets for it."""

import contextlib
import json
from pathlib import Path

import numpy as np
from PIL import Image

from sdm_jax.scenes.kubric.scenes import Blender


def overrides(root, **kubric):
    """Makes the smoke config use a few small Kubric scenes."""
    options = dict(clips=8, validation_clips=4, frames=4, samples=4, denoise=False, threads=1)
    return {
        "data.root": str(root),
        "data.mix": "kubric",
        "probe.kubric.clips": 3,
        "probe.kubric.test_clips": 2,
        **{f"data.kubric.{key}": value for key, value in (options | kubric).items()},
    }


def write_scene(folder, camera, objects, fps=2, seed=0, **flags):
    """Frame t has the red value t."""
    frames = len(camera["positions"])
    facts = dict(frame_rate=fps, num_frames=frames)
    content = dict(flags=flags, metadata=facts, camera=camera, instances=objects)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metadata.json").write_text(json.dumps(content, default=np.ndarray.tolist))
    write_frames(folder, frames, seed)
    return folder


def write_frames(folder, frames, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 4), dtype=np.uint8)
    for t in range(frames):
        pixels[..., 0], pixels[..., 3] = t, 255
        Image.fromarray(pixels).save(folder / f"rgba_{t:05d}.png")


def track(frames, step=0.0):
    """A camera or an object that moves by `step` along x in each frame."""
    return dict(
        positions=[[step * t, 0, 1] for t in range(frames)], quaternions=[[1, 0, 0, 0]] * frames
    )


def replace_blender(monkeypatch, fail_at=None):
    """Jobs are written as metadata beside noise. Returns a list of the scenes of each start."""
    starts = []

    @contextlib.contextmanager
    def start(self):
        def render(scene, folder):
            job = self.job(scene, folder)
            objects = []
            if body := job["body"]:
                turns = [body["quaternion"]] * len(body["positions"])
                objects.append(dict(positions=body["positions"], quaternions=turns))
            write_scene(folder, job["camera"], objects, job["fps"], **job["flags"])
            if sum(map(len, starts)) == fail_at:
                raise KeyboardInterrupt
            starts[-1].append(scene)

        starts.append([])
        yield render

    monkeypatch.setattr(Blender, "start", start)
    return starts


def write_box(path: Path, sides, corner=(5, -3, 2)):
    """A textured .obj box that lies away from its own origin."""
    path.parent.mkdir(parents=True, exist_ok=True)
    points = np.array(corner) + np.indices((2, 2, 2)).reshape(3, -1).T * sides
    faces = ("1243", "5786", "1562", "3487", "1375", "2684")
    lines = [
        f"mtllib {path.stem}.mtl",
        *("v {} {} {}".format(*point) for point in points),
        *("vt 0 0", "vt 1 0", "vt 1 1", "vt 0 1", "usemtl paint"),
        *("f " + " ".join(f"{v}/{i}" for i, v in enumerate(face, 1)) for face in faces),
    ]
    path.write_text("\n".join(lines))
    path.with_suffix(".mtl").write_text("newmtl paint\nmap_Kd texture.png\n")
    reds = np.kron([[255, 120], [120, 255]], np.ones((8, 8)))[..., None] * [1, 0, 0]
    Image.fromarray(reds.astype(np.uint8)).save(path.with_name("texture.png"))
    return path


def write_panorama(path: Path, seed):
    """A Radiance .hdr file of green and blue blocks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rgbe = np.random.default_rng(seed).integers(20, 256, (16, 32, 4), dtype=np.uint8)
    rgbe[..., 0], rgbe[..., 3] = 60, 128
    header = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 64 +X 128\n"
    path.write_bytes(header + rgbe.repeat(4, axis=0).repeat(4, axis=1).tobytes())
    return path
