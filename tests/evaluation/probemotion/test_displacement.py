import numpy as np

from sdm_jax.evaluation.probemotion.tasks.static import displacement, measure


def frame(*boxes):
    """From (id, left, top, width, height), on 200 x 100 pixels."""
    mask = np.zeros((100, 200), np.uint8)
    for i, x, y, width, height in boxes:
        mask[y : y + height, x : x + width] = i
    return measure(mask)


def test_the_largest_object_that_moves_gives_its_last_step():
    still, void = (1, 150, 50, 50, 50), 255
    window = [
        frame(still, (2, x, 0, 16, 4), (7, 4 * x, 10 - x // 2, 20, 20), (void, x, 60, 40, 40))
        for x in (0, 2, 6, 12)
    ]
    assert window[0].keys() == {1, 2, 7}
    np.testing.assert_allclose(displacement(window), [24 / 200, -3 / 100])


def test_an_object_must_span_over_15_pixels_in_every_frame():
    def window(width):
        return [frame((1, 20 * t, 0, width if t == 1 else 30, 2)) for t in range(4)]

    assert displacement(window(16)) is not None
    assert displacement(window(15)) is None and displacement(window(0)) is None


def test_travel_counts_from_the_first_frame_to_the_last():
    def window(end):
        return [frame((1, x, 0, 20, 20)) for x in (0, 90, 90, end)]

    assert displacement(window(11)) is not None and displacement(window(9)) is None
