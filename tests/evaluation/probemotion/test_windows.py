from sdm_jax.evaluation.probemotion.windows import choose


def test_windows_with_room_for_seven_frames_come_first():
    assert choose("a", range(3, 9)) == [6, 7, 8]
    assert choose("a", range(3, 8))[1:] == [6, 7]
    assert choose("a", [4]) == [4] and choose("a", []) == []


def test_the_choice_depends_on_the_video_alone():
    assert choose("a", range(99)) == choose("a", reversed(range(99))) != choose("b", range(99))
