"""Defines the command line: each command's options and help."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sdm_jax.errors import UserError
from sdm_jax.files import as_path, in_bucket

WORKDIR = "the run's folder, on a disk or at gs:// (default: runs/CONFIG)"
MODEL = "a work directory, an export, or a Hugging Face name (default: builtin)"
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
    for name, limit in dict(tags=10_000, world=100_000, rounds=10_000, processes=65_536).items():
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


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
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
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of these; each has a --help"
    )
    _add_config_commands(commands)
    _add_model_commands(commands)
    _add_own_labels(commands)
    return parser, commands.choices


def _add_config_commands(commands: Any) -> None:
    """Adds the commands that take a config."""

    def add(name: str) -> argparse.ArgumentParser:
        epilog = "Override any key of the config with --config.KEY=VALUE."
        command = _add(commands, name, epilog)
        command.add_argument(
            "--config",
            required=name != "probe",
            help="a config file, or the name of a shipped one, such as quick",
        )
        return command

    train = add("train")
    train.add_argument("--workdir", type=as_path, help=WORKDIR)
    where = train.add_mutually_exclusive_group()
    where.add_argument(
        "--cluster", action="store_true", help="join the other processes of a Slurm job or TPU pod"
    )
    where.add_argument(
        "--coordinator", metavar="HOST:PORT", help="or join them at process 0's address"
    )
    train.add_argument("--processes", type=int, default=1, help="how many join at that address")
    train.add_argument("--process", type=int, default=0, help="which of them this is, from 0")
    for shared in (
        add("render"),
        add("extract"),
    ):
        shared.add_argument("--workers", type=int, default=1, help="processes that share the job")
        shared.add_argument("--worker", type=int, default=0, help="which of them this is, from 0")
    probe = add("probe")
    probe.add_argument(
        "--workdir",
        type=as_path,
        nargs="+",
        action="extend",
        help=f"{WORKDIR}; several give a mean and a deviation",
    )
    probe.add_argument(
        "--extract",
        action="store_true",
        help="extract the tasks' clips however large the job is, and redo damaged ones",
    )
    plan = add("plan")
    target = plan.add_mutually_exclusive_group()
    target.add_argument("--devices", type=int, help="how many to plan for (default: this host's)")
    target.add_argument("--topology", help="compile with libtpu for TPUs, such as v5e:2x2")
    plan.add_argument(
        "--target", choices=["h100"], help="compile for this GPU, and model each kernel's time"
    )
    plan.add_argument("--hlo", type=_on_a_disk, metavar="FILE", help="save the compiled step")
    plan.add_argument(
        "--rate", type=float, help="the clips/s of one device (default: modelled for an H100)"
    )
    plan.add_argument(
        "--disk", type=float, default=7, help="the GB/s that all disks can read (default: 7)"
    )
    plan.add_argument("--cores", type=int, default=64, help="that prepare the data (default: 64)")
    plan.add_argument(
        "--compile", action="store_true", help="find the memory by compiling the step"
    )
    bench = add("bench")
    bench.add_argument(
        "--parts",
        nargs="+",
        choices=BENCH_PARTS,
        default=["step"],
        help="what to time (default: step)",
    )
    bench.add_argument(
        "--no-compile", action="store_true", help="leave out the torch.compile baseline"
    )
    profile = add("profile")
    tune = add("tune")
    tune.add_argument("--compile", action="store_true", help="add the torch.compile baseline")
    table = _add(commands, "table")
    table.add_argument(
        "folder", type=as_path, nargs="?", metavar="FOLDER", help="with runs as VARIANT/RUN"
    )
    table.add_argument("--variants", action="store_true", help="or list the paper's variants")
    for timed in (bench, tune):
        timed.add_argument(
            "--rounds", type=int, default=3, help="timings of each thing (default: 3)"
        )
    for tracing in (profile, tune):
        tracing.add_argument("--workdir", type=as_path, help=WORKDIR)
    for reporting in (plan, bench, profile, tune, table):
        reporting.add_argument("--json", action="store_true", help="print one JSON object")


def _add_model_commands(commands: Any) -> None:
    """Adds the commands that use a trained model, and take no config."""
    dash = "Write a name that starts with a dash as ./-NAME, or after --."
    embed = _add(commands, "embed", dash)
    embed.add_argument("videos", type=Path, nargs="+", metavar="VIDEO", help="a file or a folder")
    embed.add_argument(
        "--window", type=int, default=0, help="restart the recurrence after this many frames"
    )
    embed.add_argument("--no-plots", action="store_true", help="skip the plots, which are slow")
    tag = _add_tag(commands, dash)
    visualize = _add(commands, "visualize", dash)
    visualize.add_argument("video", type=Path, metavar="VIDEO")
    visualize.add_argument(
        "other", type=Path, nargs="?", metavar="OTHER", help="a video to apply the tokens to"
    )
    visualize.add_argument("--start", type=float, default=0, help="in seconds (default: 0)")
    visualize.add_argument("--frames", type=int, default=20, help="at most (default: 20)")
    export = _add(commands, "export")
    reconstruct = _add(commands, "reconstruct", dash)
    reconstruct.add_argument("video", type=Path, metavar="VIDEO")
    reconstruct.add_argument("--model", help="a Scr4tch run or export (default: builtin)")
    reconstruct.add_argument(
        "--fps", type=float, help="the rate to read (default: the model's, or the video's if lower)"
    )
    reconstruct.add_argument(
        "--adapt-steps", type=int, default=0, help="first train on this video for so many steps"
    )
    export.add_argument(
        "--without-backbone",
        action="store_true",
        help="write a small folder for JAX alone, which loads the backbone by its name",
    )
    evaluate = _add_evaluate(commands)
    for command in (embed, tag, visualize, export, evaluate):
        command.add_argument("--model", help=MODEL)
    for command in (embed, tag, visualize, export, reconstruct):
        command.add_argument("--out", type=_on_a_disk, required=True, help="the folder to write")
    for command in (embed, tag):
        command.add_argument(
            "--dtype",
            choices=["float32", "bfloat16"],
            default="float32",
            help="of the backbone; bfloat16 is faster on hardware that has it (default: float32)",
        )
    similar = _add_similar(commands, dash)
    for command in (embed, tag, visualize, reconstruct, similar):
        command.add_argument(
            "--source-fps",
            type=float,
            help="the rate of image folders, and of files that state none",
        )


def _add_tag(commands: Any, epilog: str) -> argparse.ArgumentParser:
    tag = _add(commands, "tag", epilog)
    tag.add_argument("videos", type=Path, nargs="+", metavar="VIDEO", help="a file or a folder")
    tag.add_argument("--no-pictures", action="store_true", help="save none for the gallery")
    tag.add_argument("--workers", type=int, default=1, help="processes that share the job")
    tag.add_argument("--worker", type=int, default=0, help="which of them this is, from 0")
    return tag


def _add_similar(commands: Any, dash: str) -> argparse.ArgumentParser:
    similar = _add(commands, "similar", dash)
    similar.add_argument("video", type=Path, metavar="VIDEO", help="any video, or an embedded .npz")
    similar.add_argument(
        "--among", type=_on_a_disk, required=True, help="from `sdm tag` or `sdm embed`"
    )
    similar.add_argument(
        "--by",
        choices=["camera", "object"],
        default="camera",
        help="whose motion (default: camera)",
    )
    similar.add_argument("--top", type=int, default=10, help="how many to list (default: 10)")
    similar.add_argument(
        "--keep-missing", action="store_true", help="also list videos that are no longer there"
    )
    similar.add_argument("--json", action="store_true", help="print one JSON object")
    similar.add_argument("--shot", type=int, help="which of its shots (default: the longest)")
    similar.add_argument("--model", help="the folder's model, if that has moved")
    return similar


def _add_evaluate(commands: Any) -> argparse.ArgumentParser:
    evaluate = _add(commands, "evaluate")
    evaluate.add_argument(
        "folder",
        type=Path,
        nargs="?",
        metavar="FOLDER",
        help="of videos, each with a CSV beside it",
    )
    evaluate.add_argument(
        "--world", type=int, default=0, metavar="N", help="or render this many unseen scenes"
    )
    evaluate.add_argument(
        "--cover", type=float, default=0, help="in which movers fill at least this share of a frame"
    )
    evaluate.add_argument(
        "--tags",
        type=int,
        default=0,
        metavar="N",
        help="score `sdm tag` instead, on moves over N stills from FOLDER's videos",
    )
    evaluate.add_argument(
        "--fixed", type=Path, help="with --tags: videos of moving objects from fixed cameras"
    )
    evaluate.add_argument("--no-baselines", action="store_true", help="score the model alone")
    evaluate.add_argument("--each", action="store_true", help="also score each sequence")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return evaluate


def _add_own_labels(commands: Any) -> None:
    """Adds the options of `sdm probe --labels`, and the command that applies its probe."""
    own = commands.choices["probe"].add_argument_group("your own labels, in place of --config")
    own.add_argument("--labels", type=_on_a_disk, metavar="CSV", help="videos and their labels")
    own.add_argument("--out", type=_on_a_disk, help="the folder for the probe and its scores")
    own.add_argument("--model", help=MODEL)
    own.add_argument("--videos", type=_on_a_disk, help="their folder (default: the CSV's)")
    own.add_argument("--label-column", metavar="NAME", help="if the CSV has several")
    own.add_argument("--group-column", metavar="NAME", help="videos that must share a split")
    own.add_argument("--kind", choices=["classes", "numbers"], help="(default: from the labels)")
    label = _add(commands, "label")
    label.add_argument("videos", type=Path, nargs="+", metavar="VIDEO", help="a file or a folder")
    label.add_argument("--probe", type=_on_a_disk, required=True, help="the probe's folder")
    label.add_argument("--out", type=_on_a_disk, required=True, help="the CSV file to write")
    label.add_argument("--model", help="where the probe's model is, if it has moved")
    for command in (own, label):
        command.add_argument(
            "--source-fps", type=float, help="the rate of image folders, and of files with none"
        )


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


def _add(commands: Any, name: str, epilog: str = "") -> argparse.ArgumentParser:
    [summary] = [job[name] for job in JOBS.values() if name in job]
    description = f"{summary[0].upper()}{summary[1:]}."
    return commands.add_parser(name, description=description, epilog=epilog, allow_abbrev=False)


def _on_a_disk(text: str) -> Path:
    if in_bucket(text):
        raise argparse.ArgumentTypeError("give a folder on a disk, or a mounted bucket")
    return as_path(text)
