import copy

import pytest

from sdm_jax.commands.arguments import split_overrides
from sdm_jax.config import SHIPPED, chosen_keys, flatten, load_config
from sdm_jax.errors import UserError


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.py")), ids=lambda path: path.stem)
def test_every_value_survives_being_written_as_an_override(path):
    values = flatten(load_config(path))
    assert flatten(load_config(path.stem, {k: str(v) for k, v in values.items()})) == values


def test_the_paper_config_has_none_of_our_additions():
    config = load_config("sdm")
    assert not config.model.pair_mixing and not config.features.projection
    assert not (config.model.matching or config.model.warping or config.features.brightness)
    assert (config.optimizer.name, config.learning_rate) == ("adamw", 6.25e-5)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "2e3", 2000),
        ("learning_rate", "1", 1.0),
        ("model.joint", "TRUE", True),
        ("features.blocks", "-1", (-1,)),
        ("features.blocks", "[0, 2]", (0, 2)),
        ("data.videos", "2024", "2024"),
        ("data.videos", "my clips=(new)", "my clips=(new)"),
    ],
)
def test_text_takes_the_type_of_its_key(key, text, value):
    overrides, others = split_overrides(["train", f"--config.{key}={text}", "--config", "sdm"])
    assert others == ["train", "--config", "sdm"]
    assert split_overrides([f"--config.{key}", text])[0] == overrides
    found = flatten(load_config("sdm", overrides))[key]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("key", "text", "said"),
    [
        ("batchsize", "8", "Did you mean batch_size"),
        ("width", "8", "Did you mean model.width"),
        ("steps", "1.5", "a whole number"),
        ("steps", "0", "1 or more"),
        ("learning_rate", "nan", "above 0"),
        ("model.joint", "maybe", "true or false"),
        ("model.width", "100", "a multiple of 24"),
        ("optimizer.name", "sgd", "adamw or muon"),
    ],
)
def test_a_bad_override_is_named_with_its_cure(key, text, said):
    with pytest.raises(UserError, match=f"config.{key}: .*{said}"):
        load_config("sdm", {key: text})


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("config.model.widht = 64", "line 4: .*widht"),
        ("config.steps = 'many'", "line 4: TypeError"),
        ("config.steps =", "SyntaxError.*line 4"),
        ("config = None", "returns a config"),
        ("config = type(config)()", "config.seed: is missing"),
    ],
)
def test_a_mistake_in_the_users_own_config_is_named(tmp_path, line, said):
    start = (
        "from sdm_jax.config import load_config\ndef get_config():\n config = load_config('sdm')"
    )
    (tmp_path / "mine.py").write_text(f"{start}\n {line}\n return config")
    with pytest.raises(UserError, match=said):
        load_config(tmp_path / "mine.py")


@pytest.mark.parametrize("name", ["sdm", "scr4tch"])
def test_every_size_has_a_limit(name):
    """The keys that are let through cost nothing when they are large, or are checked on devices."""
    harmless = {"seed", "log_every", "eval_every", "eval_clips", "checkpoint_every", "mesh.fsdp"}
    harmless |= {"keep_checkpoints", "speed.accumulate", "speed.unroll"}
    for key, value in flatten(load_config(name)).items():
        if type(value) is int and key not in harmless:
            with pytest.raises(UserError):
                load_config(name, {key: 3 * 2**30})


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("batch_size", 10**9, "65,536"),
        ("model.width", 10**6, "16,384"),
        ("model.registers", 10**6, "4,096"),
        ("data.synthetic.clips", 10**9, "10,000,000"),
    ],
)
def test_an_absurd_size_is_refused_by_its_limit(key, value, limit):
    with pytest.raises(UserError, match=f"config.{key}: .* is past the limit of {limit}"):
        load_config("smoke", {key: value})


def test_a_value_that_a_file_assigns_is_chosen_although_it_equals_the_default(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from sdm_jax.config import load_config\n"
        "def get_config():\n"
        "    config = load_config('sdm')\n"
        "    config.features.fps = 2.0\n"
        "    config.data.kubric.update(frames=10)\n"
        "    return config\n"
    )
    config = load_config(tmp_path / "mine.py", {"seed": "0"})
    assert chosen_keys(copy.deepcopy(config)) == {"features.fps", "data.kubric.frames", "seed"}
    assert not chosen_keys(load_config("sdm"))
