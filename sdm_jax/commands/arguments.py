"""Defines the command line: each command's options and help."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sdm_jax.errors import UserError
from sdm_jax.files import as_path, in_bucket

WORKDIR = "the run's folder, on a disk or at gs:// (default: runs/CONFIG)"
MODEL = "builtin (the default), small, a work directory, an export, or a Hugging Face name"
SOURCE_FPS = "the rate of image folders, and of files that state none"
BENCH_PARTS = ("step", "backbone", "embedding", "pipeline", "extraction", "training", "rasteriser")
# Each command's summary, under the job that it belongs to. `sdm --help` lists them in this order.
JOBS = {
    "train a model": dict(
        train="prepare small data, then train or resume (the default command)",
        render="write synthetic clips with their true motion",
        extract="add the videos that the feature store lacks",
    ),
    "score a model": dict(
        probe="score a run (SDM's with ProbeMotion), or fit your own --labels",
        table="gather probed runs into the table of the paper's ablations",
        evaluate="score a model against true motion, beside baselines",
    ),
    "use a model on videos": dict(
        embed="write each video's motion tokens, and its motion",
        tag="say how the camera and the objects move in each shot",
        similar="list the shots that move most like a video",
        label="label videos with a probe from `sdm probe --labels`",
        visualize="draw what a model makes of a video",
        reconstruct="find a video's cameras and 4D scene",
        export="write a model as a folder; PyTorch loads SDM's without JAX",
    ),
    "plan and time a run, with no data": dict(
        plan="count a run's FLOPs, memory, storage and hours",
        tune="check an accelerator's results and find its fastest settings",
        bench="time the step beside its PyTorch baselines",
        profile="show a step's time and FLOPs by stage",
    ),
}
WITH_A_CONFIG = ("train", "render", "extract", "probe", "plan", "tune", "bench", "profile")

Commands = dict[str, argparse.ArgumentParser]


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the checked options by name, with the verb, which defaults to train, as `command`."""
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments = ["train", *arguments]
    parser, commands = _parsers()
    if arguments[0] in commands and "--" not in arguments:  # so that files may follow options
        parsed = commands[arguments[0]].parse_intermixed_args(arguments[1:])
    else:
        parsed = parser.parse_args(arguments)
    options: dict[str, Any] = vars(parsed) | dict(command=arguments[0])
    for name in ("devices", "rate", "disk", "cores", "rounds", "top"):
        if options.get(name) is not None and not options[name] > 0:
            raise UserError(f"--{name}: {options[name]} is not allowed. Give a number above 0.")
    for name, limit in dict(world=100_000, rounds=10_000, processes=65_536).items():
        if options.get(name, 0) > limit:
            raise UserError(f"--{name}: {options[name]:,} is past the limit of {limit:,}.")
    for one, many in [("worker", "workers"), ("process", "processes")]:
        if one in options and not 0 <= options[one] < options[many]:
            raise UserError(
                f"There is no {one} {options[one]} among {options[many]}. Give at least one "
                f"{one}, and number them from 0."
            )
    if options["command"] == "probe":
        _check_probe(options)
    address = (options.get("coordinator") or "").rpartition(":")
    if (options.get("processes", 1) > 1 or any(address)) and not (
        address[0] and address[2].isdecimal()
    ):
        raise UserError("--coordinator: give process 0's address, as in 10.0.0.1:9876.")
    return options


def split_overrides(arguments: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Takes `--config.key=value` and `--config.key value` out from the other arguments.

    `ml_collections.config_flags` would read `--config.model.joint false` as true, and refuse 2e3.
    """
    overrides, others = {}, []
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("--config."):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument}: has no value. Write {argument}=VALUE.")
        overrides[key] = value
    return overrides, others


def _parsers() -> tuple[argparse.ArgumentParser, Commands]:
    jobs = [
        "\n".join([f"{job}:", *(f"  {name:<13}{summary}" for name, summary in summaries.items())])
        for job, summaries in JOBS.items()
    ]
    about = "The Structured Dynamics Model: motion tokens learned from video."
    parser = argparse.ArgumentParser(
        "sdm",
        description="\n\n".join([about, *jobs]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    verbs = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of these; each has a --help"
    )
    commands = {
        name: verbs.add_parser(name, description=f"{x[0].upper()}{x[1:]}.", allow_abbrev=False)
        for job in JOBS.values()
        for name, x in job.items()
    }
    for add_options in (_add_shared, _add_training, _add_scoring, _add_using, _add_timing):
        add_options(commands)
    return parser, commands


def _add_shared(commands: Commands) -> None:
    """Adds the options that mean the same for several commands."""

    def add(names: str, option: str, **settings: Any) -> None:
        for name in names.split():
            commands[name].add_argument(option, **settings)

    for name in WITH_A_CONFIG:
        shipped = "a config file, or the name of a shipped one, such as quick"
        add(name, "--config", required=name != "probe", help=shipped)
        commands[name].epilog = "Override any key of the config with --config.KEY=VALUE."
    for name in ("embed", "tag", "similar", "label", "visualize", "reconstruct"):
        add(name, "--source-fps", type=float, help=SOURCE_FPS)
        commands[name].epilog = "Write a name that starts with a dash as ./-NAME, or after --."
    for name in ("embed", "tag", "visualize", "reconstruct", "export"):
        add(name, "--out", type=_on_a_disk, required=True, help="the folder to write")
    add("label", "videos", type=Path, nargs="+", metavar="VIDEO", help="a file or folder")
    add("embed tag", "videos", type=Path, nargs="*", metavar="VIDEO", help="a file or folder")
    add("embed tag", "--list", dest="listed", type=Path, metavar="FILE", help="a path on each line")
    add("embed tag", "--cuts", type=Path, metavar="CSV", help="your own shots: video and start_s")
    add("visualize reconstruct", "video", type=Path, metavar="VIDEO")
    add("embed tag visualize export evaluate", "--model", help=MODEL)
    add("train profile tune", "--workdir", type=as_path, help=WORKDIR)
    add("render extract tag", "--workers", type=int, default=1, help="processes that share the job")
    add("render extract tag", "--worker", type=int, default=0, help="which of them this is, from 0")
    add("bench tune", "--rounds", type=int, default=3, help="timings of each thing (default: 3)")
    add(
        "embed tag",
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the backbone; bfloat16 is faster on hardware that has it (default: float32)",
    )
    for name in ("plan", "tune", "bench", "profile", "table", "evaluate", "similar"):
        add(name, "--json", action="store_true", help="print one JSON object")


def _add_training(commands: Commands) -> None:
    add = commands["train"].add_mutually_exclusive_group().add_argument
    add("--cluster", action="store_true", help="join the other processes of a Slurm job or TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or join them at process 0's address")
    add = commands["train"].add_argument
    add("--processes", type=int, default=1, help="how many join at that address")
    add("--process", type=int, default=0, help="which of them this is, from 0")


def _add_scoring(commands: Commands) -> None:
    add = commands["probe"].add_argument
    several = f"{WORKDIR}; several give a mean and a deviation"
    add("--workdir", type=as_path, nargs="+", action="extend", help=several)
    add(
        "--extract",
        action="store_true",
        help="extract the tasks' clips however large the job is, and redo damaged ones",
    )
    add = commands["probe"].add_argument_group("your own labels, in place of --config").add_argument
    add("--labels", type=_on_a_disk, metavar="CSV", help="videos and their labels")
    add("--out", type=_on_a_disk, help="the folder for the probe and its scores")
    add("--model", help=MODEL)
    add("--videos", type=_on_a_disk, help="their folder (default: the CSV's)")
    add("--label-column", metavar="NAME", help="if the CSV has several")
    add("--group-column", metavar="NAME", help="videos that must share a split")
    add("--kind", choices=["classes", "numbers"], help="(default: from the labels)")
    add("--source-fps", type=float, help=SOURCE_FPS)

    add = commands["table"].add_argument
    add("folder", type=as_path, nargs="?", metavar="FOLDER", help="with runs as VARIANT/RUN")
    add("--variants", action="store_true", help="or list the paper's variants")

    add = commands["evaluate"].add_argument
    add(
        "folder",
        type=Path,
        nargs="?",
        metavar="FOLDER",
        help="of videos, each with a CSV beside it",
    )
    add("--world", type=int, default=0, metavar="N", help="or render this many unseen scenes")
    add(
        "--cover", type=float, default=0, help="in which movers fill at least this share of a frame"
    )
    add("--shots", type=Path, metavar="CSV", help="or score `sdm tag` on these labelled shots")
    add("--no-baselines", action="store_true", help="score the model alone")
    add("--each", action="store_true", help="also score each sequence")


def _add_using(commands: Commands) -> None:
    add = commands["embed"].add_argument
    add("--window", type=int, default=0, help="restart the recurrence after this many frames")
    add("--no-plots", action="store_true", help="skip the plots, which are slow")

    add = commands["tag"].add_argument
    add("--no-pictures", action="store_true", help="save none for the gallery")

    add = commands["similar"].add_argument
    add("video", type=Path, metavar="VIDEO", help="any video, or an embedded .npz")
    add("--among", type=_on_a_disk, required=True, help="from `sdm tag` or `sdm embed`")
    add(
        "--by",
        choices=["camera", "object"],
        default="camera",
        help="whose motion (default: camera)",
    )
    add("--top", type=int, default=10, help="how many to list (default: 10)")
    add("--keep-missing", action="store_true", help="also list videos that are no longer there")
    add("--shot", type=int, help="which of its shots (default: the longest)")
    add("--model", help="the folder's model, if that has moved")

    add = commands["label"].add_argument
    add("--probe", type=_on_a_disk, required=True, help="the probe's folder")
    add("--out", type=_on_a_disk, required=True, help="the CSV file to write")
    add("--model", help="where the probe's model is, if it has moved")

    add = commands["visualize"].add_argument
    add("other", type=Path, nargs="?", metavar="OTHER", help="a video to apply the tokens to")
    add("--start", type=float, default=0, help="in seconds (default: 0)")
    add("--frames", type=int, default=20, help="at most (default: 20)")

    add = commands["reconstruct"].add_argument
    add("--model", help="a Scr4tch run or export (default: builtin)")
    add(
        "--fps", type=float, help="the rate to read (default: the model's, or the video's if lower)"
    )
    add("--adapt-steps", type=int, default=0, help="first train on this video for so many steps")

    commands["export"].add_argument(
        "--without-backbone",
        action="store_true",
        help="write a small folder for JAX alone, which loads the backbone by its name",
    )


def _add_timing(commands: Commands) -> None:
    add = commands["plan"].add_mutually_exclusive_group().add_argument
    add("--devices", type=int, help="how many to plan for (default: this host's)")
    add("--topology", help="compile with libtpu for TPUs, such as v5e:2x2")
    add = commands["plan"].add_argument
    add("--target", choices=["h100"], help="compile for this GPU, and model each kernel's time")
    add("--hlo", type=_on_a_disk, metavar="FILE", help="save the compiled step")
    add("--rate", type=float, help="the clips/s of one device (default: modelled for an H100)")
    add("--disk", type=float, default=7, help="the GB/s that all disks can read (default: 7)")
    add("--cores", type=int, default=64, help="that prepare the data (default: 64)")
    add("--compile", action="store_true", help="find the memory by compiling the step")

    add = commands["tune"].add_argument
    add("--compile", action="store_true", help="add the torch.compile baseline")

    add = commands["bench"].add_argument
    add(
        "--parts",
        nargs="+",
        choices=BENCH_PARTS,
        default=["step"],
        help="what to time (default: step)",
    )
    add("--no-compile", action="store_true", help="leave out the torch.compile baseline")


def _check_probe(options: dict[str, Any]) -> None:
    """Refuses a mixture of the two forms of `sdm probe`."""
    of_a_run = ("config", "workdir", "extract")
    given = [name for name, x in options.items() if x not in (None, False) and name != "command"]
    form = "labels" if options["labels"] else "config"
    if form not in given or (form == "labels" and "out" not in given):
        raise UserError("`sdm probe` needs either --config, or both --labels and --out.")
    for name in given:
        if (name in of_a_run) != (form == "config"):
            raise UserError(
                f"--{name.replace('_', '-')} does not go with --{form}. Give a run as --workdir "
                "with --config, or as --model with --labels."
            )


def _on_a_disk(text: str) -> Path:
    if in_bucket(text):
        raise argparse.ArgumentTypeError("give a folder on a disk, or a mounted bucket")
    return as_path(text)
