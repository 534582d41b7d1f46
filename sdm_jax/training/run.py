"""Sets up a run of any model: opens its data, checks that it may resume, and starts the loop."""

import abc
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.config.models import model_name, model_of
from sdm_jax.data import mix, prepare, stored_cuts
from sdm_jax.data.feeds import store_folder
from sdm_jax.data.mix import Stream
from sdm_jax.data.projection import Projection
from sdm_jax.data.shares import shares, streamed_names
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.files import named_errors
from sdm_jax.training import hosts, loop, metrics, sharding
from sdm_jax.training import workdir as workdirs
from sdm_jax.training.checkpoints import check_for_checkpoints

Record = dict[str, Any]  # the content of run.json
Fit = Callable[[ConfigDict, Record | None, Any], None]

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What the loop needs to begin or to resume."""

    task: loop.Task
    record: Record  # further fields for run.json
    params: Any = None  # the first weights, on the host, if they are not the task's fresh ones


class Run(abc.ABC):
    """The part of setting up a run that differs between models.

    `train` calls the methods in the order in which they stand here. Their `store` is None if every
    source is streamed. `earlier` is the record of the run that is being resumed, if any.

    Args:
        config: A checked config. A subclass may complete it, as SDM's does from `init_from`.
        workdir: The run's folder. It is None for the commands that only prepare data.
    """

    # The keys and groups of keys that a resumed run may not change.
    FIXED: ClassVar[tuple[str, ...]] = ("seed", "batch_size", "model", "features", "data.frames")

    def __init__(self, config: ConfigDict, workdir: Path | None = None) -> None:
        self.config, self.workdir = config, workdir
        self.earlier = workdirs.earlier_run(workdir, model_name(config)) if workdir else None
        if self.earlier:
            workdirs.keep_stored_values(config, self.earlier)

    @abc.abstractmethod
    def sources(self) -> list[Source]:
        """Opens the sources of `config.data.mix`."""

    def features(self) -> tuple[Backbone | None, Projection | None]:
        """Returns what turns frames into stored features. With no backbone, frames are stored."""
        return None, None

    def kinds(self) -> Sequence[int]:
        """Returns the weight of each `Label` among a labelled source's clips."""
        return (0, 0, 1)

    def facts(self, store: Store | None) -> Record:
        """Returns fields for run.json that every host must agree on."""
        return {}

    @abc.abstractmethod
    def start(self, store: Store | None, streams: Sequence[Stream], mesh: Mesh) -> Start:
        """Makes the task. All checks have passed, so this may write into the run's folder."""

    def render(self, worker: int, workers: int) -> int | None:
        """Writes rendered clips to files and counts them, or returns None if they have no files."""
        return None


def open_run(config: ConfigDict, workdir: Path | None = None) -> Run:
    """Returns the `Run` of the model that a config names."""
    return model_of(config).entry_point("run:RUN")(config, workdir)


def train(
    config: ConfigDict,
    workdir: Path,
    then: Callable[[ConfigDict, Path], None] | None = None,
    fit: Fit | None = None,
) -> bool:
    """Prepares any small data, and then trains or resumes. Every process calls it.

    Args:
        config: A checked config of any model.
        workdir: The run's folder, which no other run may write meanwhile.
        then: Called if the run reaches its last step, while the folder is still locked.
        fit: Called with the record of any earlier run and with any backbone, to fit
            the config to the devices.

    Returns:
        Whether the run has reached its last step. After SIGTERM it may not have.
    """
    check_for_checkpoints(workdir)
    metrics.check_wandb_installed(config)
    mesh = sharding.make_mesh(config.mesh.fsdp, config.batch_size, config.speed.accumulate)
    with named_errors(workdir, "--workdir"):
        before, run = workdirs.identity(workdir), open_run(config, workdir)
    sources = run.sources()
    with workdirs.writing(workdir):
        # Every process reads this before the first one writes, which waits for them in `_set_up`.
        if workdirs.identity(workdir) != before:
            raise UserError(f"{workdir}: another run wrote it while this one started. Run again.")
        start = _set_up(run, sources, mesh, workdir, fit)
        del run  # A backbone or a parent model would hold device memory for the whole run.
        loop.train(start.task, config, mesh, workdir, start.params)
        finished = workdirs.saved_step(workdir) >= config.steps
        if finished and then:
            then(config, workdir)
    return finished


def _set_up(
    run: Run, sources: Sequence[Source], mesh: Mesh, workdir: Path, fit: Fit | None
) -> Start:
    config, model, earlier = run.config, model_name(run.config), run.earlier
    if earlier:
        workdirs.check_fixed(workdir, earlier, config, run.FIXED)
    features, streamed = run.features(), streamed_names(config)
    if fit:
        fit(config, earlier, features[0])
    for change in workdirs.changes(earlier, config) if earlier else ():
        log.info("config.%s changes from %r to %r", *change)
    stored = [source for source in sources if source.name not in streamed]
    tables: dict[str, Any] = {x.name: x.streamed(config) for x in sources if x.name in streamed}
    store, cuts = None, {}
    if stored:
        store = prepare.prepare(config, stored, *features)
        tables |= {source.name: store.table(source.name) for source in stored}
        searched = [tables[x.name] for x in stored if stored_cuts.are_wanted(config, x)]
        cuts = {table: stored_cuts.of_table(table) for table in searched}
        mix.report([tables[source.name] for source in stored], config.data.frames, cuts)
    fractions = {tables[name]: share for name, share in shares(config).items()}
    streams = mix.make_streams(fractions, run.kinds(), config.data.frames, cuts)

    facts = dict(data=mix.describe(fractions, cuts), **run.facts(store))
    if earlier:
        workdirs.check_data(workdir, earlier, facts, config.data.allow_changes)
    settled = [config.data.feed, config.speed.accumulate]
    hosts.check_same(settled, "config.data.feed or speed.accumulate: differs between the hosts")
    hosts.check_same(facts, f"{store_folder(config)}: holds other videos or features on each host")
    start = run.start(store, streams, mesh)
    # A finished run keeps its record, which would otherwise describe weights that do not exist.
    if hosts.is_first() and workdirs.saved_step(workdir) < config.steps:
        workdirs.write_record(workdir, model, config, devices=mesh.size, **facts, **start.record)
    return start
