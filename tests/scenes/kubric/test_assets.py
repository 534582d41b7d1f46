import shutil

import pytest

from sdm_jax.data.sources.kubric import find_assets
from sdm_jax.errors import UserError
from sdm_jax.scenes.kubric.scenes import measure
from tests.scenes.kubric.fakes import write_box, write_panorama


def test_a_tenth_is_kept_for_the_test_with_its_copies(tmp_path):
    for i in range(20):
        write_panorama(tmp_path / "a" / f"{i}.hdr", seed=i)
        write_panorama(tmp_path / "a" / "copies" / f"{i}.HDR", seed=i)
    assets = find_assets("backgrounds", str(tmp_path / "a"))
    train, test = ({path.stem for path in assets.of(split)} for split in ("train", "test"))
    assert (len(train), len(test), len(train | test), len(assets.test)) == (18, 2, 20, 4)
    assert assets.of("probe") == assets.of("validation") == assets.train
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert find_assets("backgrounds", str(moved)).digest == assets.digest


def test_one_object_and_its_collision_hull_are_too_few(tmp_path):
    write_box(tmp_path / "visual_geometry.obj", (1, 2, 2))
    write_box(tmp_path / "collision_geometry.obj", (1, 2, 3))
    with pytest.raises(UserError, match="holds 1 different .obj files"):
        find_assets("objects", str(tmp_path))


@pytest.mark.parametrize("text", ["", "v 1 2 3", "v 1 2 x", "v 1 2\nv 3 4", "v 0 0 0\nv 1 1 nan"])
def test_a_broken_mesh_is_named(tmp_path, text):
    (tmp_path / "a.obj").write_text(text)
    with pytest.raises(UserError, match="a.obj: cannot be read as a mesh"):
        measure(tmp_path / "a.obj")
