"""Loads a config file, applies overrides from the command line, and checks the result."""

import ast
import contextlib
import copy
import difflib
import functools
import operator
import runpy
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _Watched(ConfigDict):
    """A group of a config that notes which of its keys are assigned, whatever their values."""

    @classmethod
    def of(cls, config: ConfigDict) -> ConfigDict:
        watched = cls()
        for key, x in config.items():
            ConfigDict.__setitem__(watched, key, cls.of(x) if isinstance(x, ConfigDict) else x)
        return watched

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "image_size" and isinstance(value, tuple) and value[:1] == value[1:] != ():
            value = value[0]  # A square has one spelling, so that stores and runs recognise it.
        with self.ignore_type() if key == "image_size" else contextlib.nullcontext():
            super().__setitem__(key, value)
        self.__dict__.setdefault("assigned", set()).add(key)  # No key, so no run saves it.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # It makes a copy by assigning every key.
        self.__dict__["assigned"] = set(state.get("assigned", ()))


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config, applies overrides, checks the result and locks it.

    Args:
        name: A Python file with a `get_config()`, or the name of a shipped config, such as "sdm".
        overrides: New values by dotted key, such as {"model.width": 64}. A value that is given as
            text is read as the type that its key has.

    Raises:
        UserError: with the key or the line that is wrong, and how to fix it.
    """
    path = _find(name)
    config = _execute(path)
    add_later_keys(config)
    config = config if isinstance(config, _Watched) else _Watched.of(config)
    known = flatten(config)
    for key, value in (overrides or {}).items():
        if key not in known:
            raise UserError(f"config.{key}: {path.name} has no such key. {_suggest(key, known)}")
        typed = _parse(key, value, like=known[key]) if isinstance(value, str) else value
        config.update_from_flattened_dict({key: typed})
    check(config)
    return config.lock()


def add_later_keys(config: ConfigDict | dict[str, Any]) -> None:
    """Gives a config from an earlier release the keys that it lacks, so that nothing changes."""
    schema = model_of(config).schema
    for key in schema.later_keys:
        group, _, name = key.rpartition(".")
        if (values := config.get(group) if group else config) is not None and name not in values:
            defaults = _full_size_config(model_name(config)).to_dict()
            value = functools.reduce(operator.getitem, key.split("."), defaults)
            value = copy.deepcopy(schema.released_values.get(key, value))
            with values.unlocked() if isinstance(values, ConfigDict) else contextlib.nullcontext():
                values[name] = value


def chosen_keys(config: ConfigDict) -> set[str]:
    """Returns the keys whose values are someone's choice, and not just the model's defaults.

    A key counts if it differs from the full-size config, or if an override, a config file that
    starts from another, or a program has assigned it.
    """

    def assigned(group: ConfigDict) -> Iterator[str]:
        yield from vars(group).get("assigned", ())
        for name, inner in group.items():
            if isinstance(inner, ConfigDict):
                yield from (f"{name}.{key}" for key in assigned(inner))

    defaults = flatten(_full_size_config(model_name(config)))
    return {key for key, x in flatten(config).items() if x != defaults.get(key)} | {
        *assigned(config)
    }


@functools.cache
def _full_size_config(model: str) -> ConfigDict:
    return _execute(SHIPPED / f"{model}.py")


def check(config: ConfigDict) -> None:
    """Refuses values that no run could use, before any slow work starts."""
    for problem in problems(flatten(config)):
        raise UserError(problem)


def problems(values: Mapping[str, Any]) -> Iterator[str]:
    """Yields what the named model's schema finds wrong with a flattened config."""
    return model_of(values).schema.problems(values)


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a nested config in one dict, with keys such as "model.width"."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= {f"{key}.{inner}": x for inner, x in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def _find(name: str | Path) -> Path:
    for path in (Path(name), SHIPPED / f"{name}.py"):
        if path.suffix == ".py" and path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.py")))
    raise UserError(f"{name}: no such config. Give a .py file, or one of: {names}.")


def _execute(path: Path) -> ConfigDict:
    """Runs a config file and returns its config. Any error is reported with its line."""
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except UserError:
        raise
    except Exception as error:  # The file is the user's, so whatever it raises is theirs to mend.
        lines = [
            x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(
            f"{where}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(config, ConfigDict):
        raise UserError(
            f"{path}: needs a get_config() that returns a config. See {SHIPPED / 'quick.py'}."
        )
    return config


def _suggest(key: str, known: Mapping[str, Any]) -> str:
    """Returns a sentence that names the known keys which are most like a mistyped one."""
    leaf = key.rpartition(".")[2]
    near = [k for k in known if k.startswith(f"{key}.") or k.rpartition(".")[2] == leaf]
    near = near or difflib.get_close_matches(key, list(known), n=2)
    base = model_name(known)
    return f"Did you mean {' or '.join(near)}?" if near else f"configs/{base}.py lists them all."


def _parse(key: str, text: str, like: Any) -> Any:
    """Reads an override's text as a value of the same type as `like`."""
    if isinstance(like, str):
        return text
    if key == "features.image_size":  # It is a side, or a height and a width.
        like = () if "," in text else 0
    try:
        if isinstance(like, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if isinstance(like, tuple):
            items = ast.literal_eval(f"[{text.strip().strip('()[]')}]")
            return tuple(_whole(item) for item in items)
        return _whole(ast.literal_eval(text)) if isinstance(like, int) else float(text)
    except (KeyError, SyntaxError, TypeError, ValueError, OverflowError) as error:
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(
            type(like), "whole numbers with commas between them"
        )
        raise UserError(f"config.{key}: cannot read {text!r}. Give {wanted}.") from error


def _whole(number: Any) -> int:
    """Converts a number such as 2e3 to an int, and raises ValueError if it has a fraction."""
    if int(number) != number:
        raise ValueError(number)
    return int(number)
