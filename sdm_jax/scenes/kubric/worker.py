"""Renders scenes with Kubric, reading one JSON job from each line of standard input.

It answers each job with one line, which is empty on success and otherwise holds the error.

This script runs in Kubric's own environment, so it imports nothing from the package. Kubric was
written for Blender 2.93, and its calls that make meshes and materials no longer work, so those are
made in `bpy` directly.
"""

import colorsys
import json
import multiprocessing.pool  # noqa: F401, as Kubric uses it without importing it.
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

# Blender prints to standard output. The answers get a private copy of that stream, and everything
# else is redirected to standard error.
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
# All that Kubric wants from TensorFlow here is to open local files.
os.environ["EPATH_USE_TF"] = "0"
sys.modules["tensorflow"] = tensorflow = types.ModuleType("tensorflow")
vars(tensorflow).update(io=types.SimpleNamespace(gfile=types.SimpleNamespace(GFile=open)))

import bpy  # noqa: E402
import kubric as kb  # noqa: E402
import numpy as np  # noqa: E402
from kubric.renderer import Blender  # noqa: E402

SENSOR_WIDTH = 32.0  # millimetres
DOME_RADIUS = 40.0
PANORAMA_HEIGHT = 6.0  # A panorama is projected onto the ground and the dome from this height.


def render(job: dict[str, Any], scratch: str) -> None:
    """Renders a job from `Blender.job` into the job's folder, with temporary files in `scratch`."""
    frames, flags = len(job["camera"]["positions"]), job["flags"]
    rng = np.random.default_rng(flags["seed"])
    scene = kb.Scene(
        resolution=(job["size"], job["size"]), frame_start=0, frame_end=frames - 1, gravity=(0,) * 3
    )
    renderer = Blender(
        scene, scratch, samples_per_pixel=flags["samples"], use_denoising=flags["denoise"]
    )
    settings = renderer.blender_scene
    settings.view_settings.view_transform = "Filmic"  # the default in Kubric's own Blender
    settings.render.use_persistent_data = True
    if job["threads"]:
        settings.render.threads_mode, settings.render.threads = "FIXED", job["threads"]

    add_background(scene, renderer, job["background"], rng)
    bodies = [add_body(scene, renderer, job["body"], job["fps"], rng)] if job["body"] else []
    add_camera(scene, job["camera"])

    layers = renderer.render(return_layers=("rgba", "segmentation"))
    kb.compute_visibility(layers["segmentation"], scene.assets)
    masks = kb.adjust_segmentation_idxs(layers["segmentation"], scene.assets, bodies)
    kb.post_processing.compute_bboxes(masks, bodies)
    kb.write_image_dict(dict(rgba=layers["rgba"], segmentation=masks), job["folder"])
    facts = dict(frame_rate=job["fps"], num_instances=len(bodies), background=job["background"])
    metadata = dict(
        flags=flags,
        metadata=kb.get_scene_metadata(scene, **facts),
        camera=kb.get_camera_info(scene.camera),
        instances=kb.get_instance_info(scene, bodies),
    )
    kb.write_json(metadata, Path(job["folder"], "metadata.json"))


def add_camera(scene: kb.Scene, camera: dict[str, Any]) -> None:
    scene.camera = kb.PerspectiveCamera(camera["focal_length"] * SENSOR_WIDTH, SENSOR_WIDTH)
    animate(scene.camera, position=camera["positions"], quaternion=camera["quaternions"])


def add_body(
    scene: kb.Scene, renderer: Blender, body: dict[str, Any], fps: float, rng: np.random.Generator
) -> kb.Cube:
    """Adds the moving object. Kubric tracks its box, and Blender shows the mesh in its place."""
    if body["mesh"].lower().endswith(".obj"):
        bpy.ops.wm.obj_import(
            filepath=body["mesh"], forward_axis="Y", up_axis="Z", use_split_objects=False
        )
        mesh = take_mesh()
    else:
        getattr(bpy.ops.mesh, f"primitive_{body['mesh']}_add")()
        mesh = take_mesh()
        mesh.materials.append(checks(rng))
    sides, positions = np.array(body["sides"]), np.array(body["positions"])
    points = np.array([vertex.co for vertex in mesh.vertices])
    fitted = ((points - points.min(axis=0)) / np.ptp(points, axis=0) - 0.5) * sides
    mesh.vertices.foreach_set("co", fitted.ravel())
    mesh.update()

    box = kb.Cube(
        bounds=(-sides / 2, sides / 2),
        quaternion=body["quaternion"],
        velocity=(positions[1] - positions[0]) * fps,
    )
    box.metadata.update(asset_id=body["mesh"], is_dynamic=True)
    scene.add(box)
    box.linked_objects[renderer].data = mesh
    animate(box, position=positions)
    return box


def add_background(
    scene: kb.Scene, renderer: Blender, panorama: str | None, rng: np.random.Generator
) -> None:
    """Adds the light, and a dome with a flat floor, so that a moving camera sees parallax."""
    bpy.ops.mesh.primitive_uv_sphere_add(radius=DOME_RADIUS, segments=64, ring_count=32)
    bpy.ops.object.shade_smooth_by_angle()
    dome = bpy.context.active_object
    for vertex in dome.data.vertices:
        vertex.co.z = max(vertex.co.z, 0)
    # The dome must let the light in.
    dome.visible_shadow = dome.visible_diffuse = dome.visible_glossy = False
    if panorama:
        renderer._set_ambient_light_hdri(panorama)
        # The default importance map for the light takes seconds a frame to build.
        lighting = renderer.blender_scene.world.cycles
        lighting.sampling_method, lighting.sample_map_resolution = "MANUAL", 128
        material, texture = textured("ShaderNodeTexEnvironment", (0, 0, -PANORAMA_HEIGHT))
        texture.image = renderer.ambient_hdri_node.image
    else:
        scene.ambient_illumination = kb.Color(0.5, 0.5, 0.5)
        sun = (*rng.uniform(-1, 1, size=2), 2.0)
        scene.add(kb.DirectionalLight(position=sun, look_at=(0, 0, 0), intensity=2.0))
        material = cells(rng)
    dome.data.materials.append(material)


def checks(rng: np.random.Generator) -> bpy.types.Material:
    """Returns a checkered material in two shades of a vivid colour, to stand out from `cells`."""
    material, texture = textured("ShaderNodeTexChecker", rng.uniform(size=3))
    texture.inputs["Scale"].default_value, hue = 2.0, rng.uniform()
    for name, value in dict(Color1=0.8, Color2=0.1).items():
        texture.inputs[name].default_value = (*colorsys.hsv_to_rgb(hue, 1.0, value), 1.0)
    return material


def cells(rng: np.random.Generator) -> bpy.types.Material:
    """Returns a material of pale Voronoi cells, from a random part of an endless texture."""
    material, texture = textured("ShaderNodeTexVoronoi", rng.uniform(-1000, 1000, size=3))
    texture.inputs["Scale"].default_value = rng.uniform(0.3, 1.0)
    return material


def textured(kind: str, offset: Any) -> tuple[bpy.types.Material, bpy.types.ShaderNode]:
    """Returns a matt material and the texture node of type `kind` that colours it.

    The texture is sampled at each point's position on the object plus `offset` [3].
    """
    material = bpy.data.materials.new(kind)
    material.use_nodes = True
    nodes, links = material.node_tree.nodes, material.node_tree.links
    place, shift, texture = map(nodes.new, ("ShaderNodeTexCoord", "ShaderNodeMapping", kind))
    surface = nodes["Principled BSDF"]
    shift.inputs["Location"].default_value = offset
    surface.inputs["Specular IOR Level"].default_value = 0
    links.new(place.outputs["Object"], shift.inputs["Vector"])
    links.new(shift.outputs["Vector"], texture.inputs["Vector"])
    links.new(texture.outputs["Color"], surface.inputs["Base Color"])
    return material, texture


def take_mesh() -> bpy.types.Mesh:
    """Removes the object that was just made from the scene, and returns its mesh."""
    (made,) = bpy.context.selected_objects
    mesh = made.data
    bpy.data.objects.remove(made)
    return mesh


def animate(asset: kb.Object3D, **tracks: Any) -> None:
    """Sets a keyframe in every frame. Each keyword names a property and gives its values."""
    for name, values in tracks.items():
        for frame, value in enumerate(values):
            setattr(asset, name, value)
            asset.keyframe_insert(name, frame)


if __name__ == "__main__":
    for line in sys.stdin:
        answer = ""
        try:
            with tempfile.TemporaryDirectory() as folder:
                render(json.loads(line), folder)
        except Exception as error:
            answer = repr(error)
        print(answer, file=ANSWERS, flush=True)
