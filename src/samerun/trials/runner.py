"""Run setups at seeds, storing each run, and never making one twice."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from samerun.errors import SamerunError
from samerun.launch import expand
from samerun.trials.executors import Executor
from samerun.trials.metrics import Metric
from samerun.trials.names import words
from samerun.trials.outcome import Outcome
from samerun.trials.reading import ends_in_nan, read_outcome
from samerun.trials.setups import Setup
from samerun.trials.store import DEFAULT_FOLDER, Record, RunFolder, Store
from samerun.trials.task import Task

# One crash may be the seed's doing. This many, with no run finished, is a command that does not work.
_HOPELESS_CRASHES = 3
_TICK_SECONDS = 1.0


@dataclass(frozen=True)
class RunOptions:
    """With `overlay`, what a Python process writes goes to its run's folder."""

    store: Path = DEFAULT_FOLDER
    overlay: bool = True
    max_seconds: float | None = None
    retry_failed: bool = False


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
        self._inputs: dict[Path, dict[str, str]] = {}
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
        if (record := folder.load()) and self._is_reusable(folder, record, seed, collect):
            stored: Future[Record | None] = Future()
            stored.set_result(record)
            return _Attempt(setup, seed, folder, stored, None)
        try:
            folder.make_fresh()
        except OSError as error:
            raise SamerunError(f"cannot make {folder.path}: {error.strerror}.") from None
        job = {**({"samerun.trials.reseed": {"seed": seed}} if setup.is_reseeded else {}), **setup.job}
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
        )
        self._executor.open()
        return _Attempt(setup, seed, folder, threads.submit(self._executor.run, task, stop), time.monotonic())

    def _is_reusable(self, folder: RunFolder, record: Record, seed: int, collect: str | None) -> bool:
        if record.changed_inputs():
            return False
        if record.crash:
            return not self._options.retry_failed
        if collect and record.collected != collect:
            # The file may have been written outside the run's folder, when nobody was asking for it.
            return read_outcome(folder, record, seed, self._metric, True).status != "no-metric"
        return True

    def _finish(self, attempt: _Attempt) -> Outcome:
        record, folder, name = attempt.result.result(), attempt.folder, attempt.setup.name
        assert record is not None
        home = folder.path.parent
        if changed := record.changed_inputs() or self._changed_since_start(home, record):
            raise SamerunError(
                f"{changed[0]} changed during the study, so its runs would not be comparable. "
                "Start the study again: runs made with the old file will be replaced."
            )
        if attempt.started and self._executor.slots > 1 and folder.collected.exists():
            folder.forget()
            raise SamerunError(
                f"runs that are made at the same time all write {record.collected}, so it may hold another run's "
                "result. Put {out}/ before that path in the command, or use --jobs 1."
            )
        self._seconds[name].append(record.seconds)
        outcome = read_outcome(folder, record, attempt.seed, self._metric, stored=attempt.started is None)
        return self._vetted(outcome, name, folder)

    def _changed_since_start(self, home: Path, record: Record) -> list[str]:
        known = self._inputs.setdefault(home, {})
        return [path for path, content in record.inputs.items() if known.setdefault(path, content) != content]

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
