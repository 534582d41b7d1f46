"""Parses the command line, runs one command, and turns a user's mistake into one message."""

import contextlib
import inspect
import logging
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdm_jax.commands.arguments import parse, split_overrides
from sdm_jax.config import load_config, process
from sdm_jax.errors import UserError, first_line, named_exhaustion

# These read no data, and run where tqdm and the data libraries are not installed.
WITHOUT_DATA = ("plan", "bench", "profile", "tune")
# These start without JAX. `similar` turns the compile cache on if it has to run a model.
WITHOUT_JAX = ("similar", "table")
# These modules have a function for each of their commands. Any other command is its module's `run`.
SHARED_MODULES = dict(
    training=("render", "extract", "train", "probe"),
    videos=("embed", "tag"),
    performance=WITHOUT_DATA,
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `sdm` command.

    Args:
        arguments: The command line without the program's name. It defaults to `sys.argv`.

    Returns:
        The exit status: 0 on success, 2 for a mistake in the input, and 130 after Ctrl-C.
    """
    _set_up_logs()
    try:
        with named_exhaustion():
            return _run(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        logging.getLogger("absl").disabled = True  # Orbax's threads may still report the same.
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from whatever was saved.", file=sys.stderr)
        return 130


def _set_up_logs() -> None:
    """Sends our log to stderr, with the warnings that Orbax and Grain give through absl.

    When one write of a checkpoint fails, Orbax abandons the coroutines of the others. Python would
    report those whenever it collects them, which may be after the message for the user.
    """
    for name, level in dict(sdm_jax=logging.INFO, absl=logging.WARNING).items():
        log = logging.getLogger(name)
        log.setLevel(level)
        log.handlers, log.propagate, log.disabled = [logging.StreamHandler()], False, False
    logging.getLogger("absl").addFilter(_shorten_or_drop)
    logging.getLogger("asyncio").disabled = True
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    sys.unraisablehook = _report_unless_from_asyncio


def _shorten_or_drop(record: logging.LogRecord) -> bool:
    """Gives absl's record its level and its error in place of a traceback, and says if it stays."""
    record.msg, record.args = f"absl {record.levelname.lower()}: {record.getMessage()}", None
    if record.exc_info and (error := record.exc_info[1]):
        record.msg += f" ({type(error).__name__}: {first_line(error)})"
    record.exc_info = None
    return "Skipping merge of OCDBT" not in record.msg  # Every save says so, as we use no OCDBT.


def _report_unless_from_asyncio(unraisable: Any) -> None:
    abandoned = inspect.iscoroutine(unraisable.object)
    if not abandoned and str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _run(arguments: Sequence[str]) -> int:
    overrides, others = split_overrides(arguments)
    options = parse(others)
    command = options.pop("command")
    process.keep_freed_memory()
    if (name := options.get("config")) is not None:
        options["config"] = load_config(name, overrides)
        if options.get("workdir", "") is None:
            default = Path("runs", Path(name).stem)
            options["workdir"] = [default] if command == "probe" else default
        process.set_up(options["config"])
        if options["config"].get("init_from") and command in WITHOUT_DATA:
            from sdm_jax.training.run import open_run

            open_run(options["config"])  # This gives the config that model's shape.
    elif overrides:
        raise UserError(f"--config.{next(iter(overrides))}: `sdm {command}` takes no config.")
    module = next((name for name, x in SHARED_MODULES.items() if command in x), None)
    function = f"{module}:{command}" if module else f"{command}:run"
    run = pkgutil.resolve_name(f"sdm_jax.commands.{function}")
    with _compile_cache(command, options):
        if command in WITHOUT_DATA:
            return run(**options)
        from tqdm.contrib.logging import logging_redirect_tqdm

        with logging_redirect_tqdm([logging.getLogger(name) for name in ("sdm_jax", "absl")]):
            return run(**options)


def _compile_cache(command: str, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Turns the compile cache on, and returns the context in which the command must compile."""
    if command in WITHOUT_JAX:
        return contextlib.nullcontext()
    from sdm_jax.config import compile_cache

    # Only process 0 writes the cache, so several hosts need it in a folder that they all see.
    joins = options.get("cluster") or options.get("coordinator")
    compile_cache.keep(options["workdir"] / "compiled" if joins else None)
    return compile_cache.current_scopes(command in ("plan", "profile", "tune"))


if __name__ == "__main__":
    sys.exit(main())
