from sdm_jax.evaluation.probemotion.task import choose_ends


def test_windows_with_room_for_seven_frames_come_first():
    assert choose_ends("a", range(3, 9)) == [6, 7, 8]
    assert choose_ends("a", range(3, 8))[1:] == [6, 7]
    assert choose_ends("a", [4]) == [4] and choose_ends("a", []) == []


def test_the_choice_depends_on_the_video_alone():
    assert (
        choose_ends("a", range(99))
        == choose_ends("a", reversed(range(99)))
        != choose_ends("b", range(99))
    )
