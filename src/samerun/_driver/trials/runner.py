"""Run setups at seeds, storing each run, and never making one twice."""

import collections
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job
from samerun._driver.launch import expand
from samerun._driver.trials.dependencies import Surroundings, was_cut_short
from samerun._driver.trials.executors import Executor
from samerun._driver.trials.fingerprints import inherited
from samerun._driver.trials.folders import Record, RunFolder
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.names import words
from samerun._driver.trials.outcome import Outcome
from samerun._driver.trials.privacy import Hider, seal
from samerun._driver.trials.reading import ends_in_nan, read_outcome
from samerun._driver.trials.setups import Setup
from samerun._driver.trials.store import DEFAULT_FOLDER, Store
from samerun._driver.trials.task import Task

# One crash may be the seed's doing. This many, with no run finished, is a command that does not work.
_HOPELESS_CRASHES = 3
_TICK_SECONDS = 1.0


@dataclass(frozen=True)
class RunOptions:
    """With `overlay`, what a run writes goes to its folder. `reuse_anyway` takes stored runs whatever has changed."""

    store: Path = DEFAULT_FOLDER
    overlay: bool = True
    max_seconds: float | None = None
    retry_failed: bool = False
    reuse_anyway: bool = False


@dataclass
class _Attempt:
    setup: Setup
    seed: int
    folder: RunFolder
    result: "Future[Record | None]"
    started: float | None


class Runner:
    """Use it in a `with` block, which opens the executor. It is for one thread."""

    def __init__(self, metric: Metric, executor: Executor, options: RunOptions | None = None) -> None:
        self._metric, self._executor, self._options = metric, executor, options or RunOptions()
        self._cwd = Path.cwd()
        self._store = Store(self._options.store)
        variables = {**inherited(os.environ), **executor.preparation}
        self._surroundings = Surroundings(variables, self._cwd, executor.is_remote)
        self._taken: set[RunFolder] = set()
        # What has changed since the stored runs: those that are made again, and those that are used anyway.
        self.outdated_by: str | None = None
        self._overlooked: str | None = None
        self._has_format_1 = False
        self._names: dict[Path, str] = {}
        self._crashes: collections.Counter[Path] = collections.Counter()
        self._seconds: dict[str, list[float]] = collections.defaultdict(list)
        self._pending: collections.deque[_Attempt] = collections.deque()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Runner":
        self._stack.callback(self._store.close)
        self._stack.callback(self._executor.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, setup: Setup, seed: int) -> Outcome:
        """One setup at one seed: from the store if it is there, or else run now."""
        [(outcome,)] = self.rounds([setup], [seed])
        return outcome

    def rounds(
        self, setups: Sequence[Setup], seeds: Sequence[int], tick: Callable[[], None] = lambda: None
    ) -> Generator[tuple[Outcome, ...], None, None]:
        """For each seed in turn, an outcome of each setup. `tick` is called about once a second while waiting.

        Later seeds run ahead on spare slots, but are handed over in order: a run's length may depend on how it goes,
        so taking the first to finish would bias a study. Closing the generator stops whatever still runs.
        """
        folders = [self._store.folder(setup, self._cwd, self._options.overlay) for setup in setups]
        waiting = collections.deque((s, seed, f) for seed in seeds for s, f in zip(setups, folders, strict=True))
        stop, slots = threading.Event(), self._executor.slots
        pending = self._pending = collections.deque()
        outcomes: list[Outcome] = []
        with ThreadPoolExecutor(slots) as threads:
            try:
                while waiting or pending:
                    busy = [attempt.result for attempt in pending if not attempt.result.done()]
                    if pending and pending[0].result.done():
                        outcomes.append(self._finish(pending.popleft()))
                        if len(outcomes) == len(setups):
                            yield tuple(outcomes)
                            outcomes = []
                    elif waiting and len(busy) < slots:
                        pending.append(self._begin(*waiting.popleft(), threads, stop))
                    else:
                        tick()
                        wait(busy, _TICK_SECONDS, FIRST_COMPLETED)
            finally:
                stop.set()

    @property
    def notes(self) -> list[str]:
        """What the report should say about the stored runs."""
        notes = []
        if self.outdated_by:
            notes.append(
                f"Stored runs were made again, because {self.outdated_by} has changed. "
                "Where a change cannot matter, --reuse-anyway keeps them."
            )
        if self._overlooked:
            notes.append(f"Stored runs were used although {self._overlooked} has changed.")
        if self._has_format_1:
            notes.append(
                "Some runs were stored by an earlier samerun, which noted no libraries, variables or files outside the "
                f"project. If those have changed since, delete {self._store.root}."
            )
        return notes

    def seconds_left(self, setups: Sequence[Setup], seeds: int) -> float | None:
        """About how long until `seeds` more rounds are in. None before any run has finished."""
        known = [seconds for runs in self._seconds.values() for seconds in runs]
        if not known:
            return None
        usual = {s.name: sum(runs := self._seconds.get(s.name) or known) / len(runs) for s in setups}
        spent = sum(min(time.monotonic() - a.started, usual.get(a.setup.name, 0)) for a in self._pending if a.started)
        return max(0.0, seeds * sum(usual.values()) - spent) / self._executor.slots

    def _begin(
        self, setup: Setup, seed: int, home: Path, threads: ThreadPoolExecutor, stop: threading.Event
    ) -> _Attempt:
        folder, options = RunFolder(home / f"seed-{seed}"), self._options
        collect = self._metric.file and expand(self._metric.file, seed=seed)
        variables = self._surroundings.variable_digests(home, setup.at(seed).env)
        if record := self._stored(folder, seed, collect, variables):
            stored: Future[Record | None] = Future()
            stored.set_result(record)
            return _Attempt(setup, seed, folder, stored, None)
        try:
            claim = folder.make_fresh()
        except OSError as error:
            raise SamerunError(f"cannot make {folder.path}: {error.strerror}.") from None
        job = Job(reseed=seed if setup.is_reseeded else None) | setup.job
        task = Task(
            command=setup.at(seed),
            job=job,
            folder=folder,
            cwd=self._cwd,
            store=self._store.root,
            overlay=options.overlay,
            max_seconds=options.max_seconds,
            collect=collect,
            processes=setup.processes,
            configuration=setup.configuration(seed),
            claim=claim,
            variables=variables,
        )
        self._executor.open()
        return _Attempt(setup, seed, folder, threads.submit(self._make, task, stop), time.monotonic())

    def _make(self, task: Task, stop: threading.Event) -> Record | None:
        try:
            return self._executor.run(task, stop)
        finally:
            hider = Hider([str(task.command), *self._executor.preparation.values()], task.configuration.values())
            try:
                for folder in (task.folder, *task.folder.earlier_attempts()):
                    seal(folder, hider)
            except OSError as error:
                raise SamerunError(f"cannot take the secrets out of {task.folder.path}: {error.strerror}.") from None

    def _stored(self, folder: RunFolder, seed: int, collect: str | None, variables: dict[str, str]) -> Record | None:
        """Going back to an earlier library or variable finds the runs that were set aside."""
        changes = []
        for attempt in (folder, *folder.earlier_attempts()):
            record = attempt.load()
            if record and folder in self._taken:
                return record
            if record is None or not self._is_usable(attempt, record, seed, collect):
                continue
            if attempt != folder and (record.crash or record.variables is None):
                continue
            change = self._surroundings.change_since(record, variables)
            if change is None or self._options.reuse_anyway:
                self._overlooked = self._overlooked or change
                if attempt != folder:
                    folder.go_back_to(attempt)
                return record
            changes.append(change)
        self.outdated_by = self.outdated_by or next(iter(changes), None)
        return None

    def _is_usable(self, folder: RunFolder, record: Record, seed: int, collect: str | None) -> bool:
        if record.crash:
            return not (self._options.retry_failed or was_cut_short(record.crash, self._options.max_seconds))
        if collect and record.collected != collect:
            # The file may have been written outside the run's folder, when nobody was asking for it.
            return read_outcome(folder, record, seed, self._metric, True).status != "no-metric"
        return True

    def _finish(self, attempt: _Attempt) -> Outcome:
        record, folder, name = attempt.result.result(), attempt.folder, attempt.setup.name
        if record is None:
            raise SamerunError(f"the run in {folder.path} was stopped from outside. Start the study again to go on.")
        self._taken.add(folder)
        self._has_format_1 |= record.variables is None
        is_new = attempt.started is not None
        is_checked = is_new or not self._options.reuse_anyway
        if is_checked and (changed := self._surroundings.change_during_the_study(record, is_new)):
            raise SamerunError(
                f"{changed} changed during the study, so its runs would not be comparable. "
                "Start the study again: runs made with the old file will be replaced."
            )
        if attempt.started and self._executor.slots > 1 and folder.collected.exists():
            folder.forget()
            raise SamerunError(
                f"runs that are made at the same time all write {record.collected}, so it may hold another run's "
                "result. Put {out}/ before that path in the command, or use --jobs 1."
            )
        self._seconds[name].append(record.seconds)
        outcome = read_outcome(folder, record, attempt.seed, self._metric, stored=not is_new)
        return self._vetted(outcome, name, folder)

    def _vetted(self, outcome: Outcome, name: str, folder: RunFolder) -> Outcome:
        """Stop at once if the setup cannot give the metric at all. A later failure is one run's, and is counted."""
        home = folder.path.parent
        if outcome.status == "no-metric" and self._names and ends_in_nan(folder):
            return dataclasses.replace(outcome, status="nan", detail="it printed NaN, and ended with no metric")
        if outcome.status == "no-metric" and home not in self._names:
            raise SamerunError(f"in the {name}'s first run, {outcome.detail} Its output is in {folder.logs}.")
        if outcome.status == "crashed":
            self._crashes[home] += 1
            if home not in self._names and self._crashes[home] >= _HOPELESS_CRASHES:
                raise all_crashed(name, outcome)
        elif outcome.name and words(first := self._names.setdefault(home, outcome.name)) != words(outcome.name):
            detail = f"it reported `{outcome.name}`, where the first run reported `{first}`"
            return dataclasses.replace(outcome, status="no-metric", value=None, detail=detail)
        return outcome


def all_crashed(name: str, last: Outcome) -> SamerunError:
    return SamerunError(f"every run of the {name} has crashed. In the last, {last.detail}\nSee {last.folder}.")
