import struct
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from sdm_jax.errors import UserError
from sdm_jax.video import images
from sdm_jax.video.reading import read_video
from tests.videos import animate

NOISE = np.random.default_rng(0).integers(0, 256, (3, 20, 30, 3), dtype=np.uint8)


def test_images_are_listed_in_number_order_without_hidden_or_other_files(tmp_path):
    wanted = ["f_1.png", "F_2.JPG", "f_003.Jpeg", "f_10.jpg", "g.webp"]
    for name in [*wanted, "._f_1.jpg", "poses.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    assert [path.name for path in images.list_images(tmp_path)] == wanted
    assert images.list_images(tmp_path / "folder.png") == []


def test_listing_a_missing_folder_names_it(tmp_path):
    with pytest.raises(UserError, match="absent: cannot be listed"):
        images.list_images(tmp_path / "absent")


@pytest.mark.parametrize("suffix", images.IMAGE_SUFFIXES)
def test_every_listed_suffix_is_readable(tmp_path, suffix):
    Image.new("RGB", (8, 8), (200, 90, 30)).save(tmp_path / f"a{suffix}")
    image = images.read_image(tmp_path / f"a{suffix}")
    np.testing.assert_allclose(image.getpixel((4, 4)), (200, 90, 30), atol=3)


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("1", 1, (255, 255, 255)),
        ("L", 70, (70, 70, 70)),
        ("I;16", 70 * 257, (70, 70, 70)),
        ("P", (200, 90, 30), (200, 90, 30)),
        ("LA", (70, 255), (70, 70, 70)),
        ("RGBA", (200, 90, 30, 0), (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), (127, 127, 255)),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(tmp_path, mode, stored, shown):
    Image.new(mode, (4, 4), stored).save(tmp_path / "a.png")
    image = images.read_image(tmp_path / "a.png")
    assert image.mode == "RGB"
    assert image.getpixel((0, 0)) == shown


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown turned a quarter clockwise.
    Image.fromarray(NOISE[0]).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png"), np.rot90(NOISE[0], -1))


@pytest.mark.parametrize("kept", [0, 20, 900])
def test_a_cut_image_is_named(tmp_path, kept):
    path = tmp_path / "a.png"
    Image.fromarray(NOISE[0]).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"a\.png: cannot be read as an image"):
        images.read_image(path)


@pytest.mark.parametrize("sides", [(8193, 1), (20_000, 20_000)])
def test_a_huge_image_is_refused_from_its_header(tmp_path, sides):
    (tmp_path / "a.ppm").write_bytes(b"P6 %d %d 255 " % sides)
    with pytest.raises(UserError, match=r"a\.ppm: .*limit"):
        images.read_image(tmp_path / "a.ppm")


def test_resize_is_pillows_bicubic_of_the_whole_frame():
    expected = [Image.fromarray(frame).resize((8, 8), Image.Resampling.BICUBIC) for frame in NOISE]
    resized = images.resize(NOISE, 8)
    assert resized.dtype == np.uint8
    np.testing.assert_array_equal(resized, np.stack(expected))
    assert images.resize(resized, 8) is resized
    assert images.resize(NOISE[:0], 8).shape == (0, 8, 8, 3)


@pytest.mark.parametrize(
    "stems",
    [
        "0.0 0.25 0.5 1.0 1.75 10.0",
        "t0 t0,25 t0,5 t1 t1,5",
        "-10 -1.5 -0.25 0 0.25 0.5",
        "t-2 t-1 t0 t1",
        "x_-0.5 x_-0.25 x_0.0",
        "a1.1 a1.9 a1.10 a2.1 a2.9 a2.10 a10.05.1 a10.5.2",
    ],
)
def test_names_may_be_times(tmp_path, stems):
    for stem in stems.split():
        (tmp_path / f"{stem}.png").touch()
    assert [path.stem for path in images.list_images(tmp_path)] == stems.split()


@pytest.mark.parametrize("stems", ["f-1 f-2 f-10", "2024.1.9 2024.1.25 2024.2.1"])
def test_a_hyphen_or_point_that_parts_counters_is_no_sign_or_fraction(tmp_path, stems):
    test_names_may_be_times(tmp_path, stems)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_exif_tag_of_an_odd_type_hides_no_orientation(tmp_path, orientation):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0)
    tags += struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # The resolution is text, not a ratio.
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(NOISE[0]).save(tmp_path / "odd.png", exif=exif)
    plain = Image.fromarray(NOISE[0])
    plain.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(plain)
    np.testing.assert_array_equal(images.read_image(tmp_path / "odd.png"), expected)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("f4", 1), ("f4", 65535), ("i4", 255), ("i4", 2**24 - 1), ("i4", 2**31 - 1)],
)
def test_wide_pixels_have_one_scale_in_a_folder_and_in_a_file(tmp_path, dtype, white):
    levels = np.array([0.001, 0.5, 1])
    frames = [np.full((4, 4), x * white).astype(dtype) for x in levels]
    (tmp_path / "folder").mkdir()
    for i, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"folder/{i}.tif")
    for path in (tmp_path / "folder", animate(tmp_path / "pages.tif", frames)):
        shown = read_video(path, size=None, source_fps=2)[0][:, 0, 0, 0]
        np.testing.assert_allclose(shown, 255 * levels, atol=1)


def test_floats_past_black_and_white_are_clipped(tmp_path):
    Image.fromarray(np.array([[np.nan, -0.1, 0.2, 1.1]], "f4")).save(tmp_path / "a.tif")
    assert np.array(images.read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 0, 51, 255]


def test_pillows_warning_of_a_bomb_does_not_leak(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 10000 10000 255 ")
    with warnings.catch_warnings(record=True) as caught, pytest.raises(UserError, match="limit"):
        warnings.simplefilter("always")
        images.read_image(tmp_path / "a.ppm")
    assert not caught
