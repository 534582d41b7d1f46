import jax
import numpy as np
import pytest

import sdm_jax
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion import descriptors
from sdm_jax.evaluation.probemotion.descriptors import ClipKey, Describer, list_clips, read_external
from sdm_jax.evaluation.probemotion.evaluate import with_stored_examples
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.sdm.model import SDM, init_params
from sdm_jax.training.step import op_by_op
from tests.helpers import own_videos, prepared, write_videos

CLIPS = [
    ClipKey("videos", "01.mkv", 6),
    ClipKey("videos", "00.mkv", 3),
    ClipKey("videos", "01.mkv", 4),
]

LISTED = [ClipKey("s", "a b", 3), ClipKey("s", "é", 6)]
IDS = ["s/a b@3", "s/é@6"]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("descriptors")
    write_videos(folder / "videos", [4, 8, 2])
    return folder, *prepared(own_videos(folder))


@pytest.fixture
def untrained(setup, monkeypatch):
    *_, store = setup
    monkeypatch.setattr(descriptors, "BATCH", 2)
    model = SDM(store.fields[1].size, 32, 2, 1, 1, dtype="float32", grid=(4, 4))
    return model, op_by_op(lambda key: init_params(model, key), jax.random.key(0))


def describer(setup, feed):
    _, store = prepared(own_videos(setup[0]) | {"data.feed": feed})
    return Describer(store, CLIPS, sdm_jax.load_backbone("random"))


@pytest.mark.parametrize("feed", ["features", "frames"])
def test_a_descriptor_is_the_last_token_of_the_model_run_on_the_context(setup, untrained, feed):
    store, (model, params) = setup[2], untrained
    found = describer(setup, feed).tokens(model, [(params, 2), (params, 4)])
    run = jax.jit(lambda features: model.apply({"params": params}, features[None]).tokens)
    for row, (_, name, last) in enumerate(CLIPS):
        codes, scales = store.table("videos").read(int(name[:2]))
        for frames, by_name in zip((2, 4), found, strict=True):
            p, r = (x[0, -1] for x in run((codes * scales[:, None])[last + 1 - frames : last + 1]))
            for key, expected in dict(primary=p, residual=r, both=np.r_[p, r]).items():
                np.testing.assert_allclose(by_name[key][row], expected, atol=1e-4)


@pytest.mark.parametrize("feed", ["features", "frames"])
def test_the_baselines_are_what_their_names_say(setup, untrained, feed):
    folder, reader = setup[0], describer(setup, feed)
    reader.tokens(untrained[0], [(untrained[1], 4)])
    found = dict(reader.baselines(frames=4))
    backbone = sdm_jax.load_backbone("random")
    frames = sdm_jax.read_video(folder / "videos" / "01.mkv", size=32)[0][3:7]
    patches, cls = map(np.asarray, jax.jit(backbone.apply)(backbone.params, frames))
    assert len(found) == 16
    for name, x in found.items():
        pooled = cls if name.startswith("cls") else patches.mean(axis=1)
        pooled = (pooled[:, :32] + pooled[:, 32:]) / 2 if "all_blocks" in name else pooled[:, 32:]
        pairs = (
            np.hstack([pooled[:-1], pooled[1:]]) if "concat" in name else np.diff(pooled, axis=0)
        )
        expected = pairs.mean(axis=0) if "all_pairs" in name else pairs[-1]
        np.testing.assert_allclose(x[0], expected, atol=1e-4, err_msg=name)


def test_examples_that_the_store_lacks_are_named_and_counted(setup):
    _, config, store = setup
    examples = [Example("videos", f"{i:02d}.mkv", 3, 0) for i in range(4)]
    sources = registry.training_sources(config)
    task = Task("t", "primary", 4, sources, [Problem("p", examples[::2], examples[1::2], 2)])
    task = with_stored_examples(task, store)
    assert task.problems == [Problem("p", examples[:1], examples[1:2], 2)]
    assert task.notes == [
        "t: videos left out because they are too short (1): 02.mkv",
        "t: videos left out because they are missing or unreadable (1): 03.mkv",
    ]


def test_a_clips_times_end_at_its_last_frame():
    assert list_clips(LISTED, 3, 2.0)[1] == dict(
        id=IDS[1], source="s", video="é", times=[2, 2.5, 3]
    )


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        (dict(ids=IDS[:1], descriptors=[[1]]), "no finite descriptor for 1 clips, such as s/é@6"),
        (dict(ids=IDS, descriptors=[[np.nan], [1]]), "such as s/a b@3"),
        (dict(ids=IDS, descriptors=[1, 2]), r"has descriptors \(2,\) for 2 ids"),
        (dict(ids=IDS), "cannot be read"),
        (dict(ids=np.array(IDS, object), descriptors=[[1], [2]]), "cannot be read"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, arrays, said):
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model" / "task.npz", **arrays)
    with pytest.raises(UserError, match=f"task.npz: .*{said}"):
        list(read_external(tmp_path, "task", LISTED))
