"""One replica's record file, opened once the process turns out to train."""

import collections
import functools
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from samerun._agent import manifest
from samerun._agent.frameworks import xla
from samerun._agent.loop.signals import PerReplica, faulted, position, thread
from samerun._agent.recorder.writer import Writer
from samerun._agent.user_code import Stack
from samerun._core.findings import LibraryLine
from samerun._core.jobs import Recording
from samerun._core.messages import say
from samerun._core.record import schema
from samerun._tensors.access import is_lazy

P = ParamSpec("P")
T = TypeVar("T")
_MOST_DEFERRED = 1024
_LAG = 4
_MOST_SITES = 20_000
_FLUSH_SECONDS = 0.5
_FRESH_SECONDS = 0.01


_job = Recording("")

_NAME = re.compile(r"--[A-Za-z][\w.-]{0,40}|-[A-Za-z]")
_KEY = re.compile(r"[-+~]{0,2}[A-Za-z][\w.-]{0,40}")
_SMALL_NUMBER = re.compile(r"-?(\d{1,5}(\.\d{1,6})?|\.\d{1,6})([eE]-?\d{1,2})?")
_SENSITIVE = re.compile(r"pass|pwd|pin|secret|key|token|auth|cred", re.IGNORECASE)
_HIDDEN = "..."


def is_checking() -> bool:
    return _job.checking


def diagnostics() -> Path | None:
    return Path(_job.diagnostics) if _job.diagnostics else None


def configure(job: Recording) -> None:
    global _job
    _job = job
    os.register_at_fork(after_in_child=_start_afresh)
    faulted.connect(lambda error: None if recorder().off else recorder().give_up(error))


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else None


class Recorder:
    # Spares every observation a look-up.
    any_is_off = False

    def __init__(self) -> None:
        self.status = schema.Status()
        self.off = False
        self.replica = thread.replica
        self._writer: Writer | None = None
        self._early: list[schema.Event] = []
        self._sites: dict[tuple[Stack, tuple[LibraryLine, ...]], int] = {}
        self._deferred: collections.deque[tuple[list[Tensor], Callable[[list[Tensor]], None]]] = collections.deque()
        self._flushed = self._synced = 0.0
        self._states: dict[type, Any] = {}
        self._hooks = schema.Hooks([])

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def state(self, kind: type[T]) -> T:
        """A part of the recorder keeps its state here, so that a forked child starts without it."""
        try:
            return self._states[kind]  # type: ignore[no-any-return]
        except KeyError:
            return self._states.setdefault(kind, kind())  # type: ignore[no-any-return]

    def site(self, stack: Stack) -> int:
        inside = stack[0].inside if stack else ()
        number = self._sites.get((stack, inside))
        if number is None:
            if not stack or len(self._sites) >= _MOST_SITES:
                return schema.NO_SITE
            number = self._sites[stack, inside] = len(self._sites)
            self.add(schema.Site(number, list(stack), list(inside)))
        return number

    def add(self, event: schema.Event) -> None:
        if self._writer is None:
            self._early.append(event)
        else:
            self._writer.add(event)

    def note(self, topic: str, text: str) -> None:
        self.add(schema.Note(topic, text))

    def note_hooks(self) -> None:
        """As the record opens and as it ends, since the script may import more in between."""
        before, now = self._hooks, schema.Hooks(manifest.attached(), manifest.missing())
        if now != before:
            self._hooks = now
            self.add(schema.Hooks(sorted({*now.attached} - {*before.attached}), now.missing))

    def when_read(self, tensors: list[Tensor], use: Callable[[list[Tensor]], None]) -> None:
        """Pass on copies on the host. Reading a lazy device runs its graph and would hide its faults, so that waits."""
        if not any(map(is_lazy, tensors)):
            use([tensor.cpu() for tensor in tensors])
            return
        self._deferred.append(([tensor.detach().clone() for tensor in tensors], use))
        # What the script's own barriers have computed can be fetched. The newest is left, as it may still be running.
        while len(self._deferred) > _LAG and not xla.pending(self._deferred[0][0]):
            self._read_oldest()
        if len(self._deferred) > _MOST_DEFERRED:
            self.read_deferred()

    def read_deferred(self) -> None:
        xla.compute([tensor for tensors, _ in self._deferred for tensor in tensors])
        while self._deferred:
            self._read_oldest()

    def _read_oldest(self) -> None:
        tensors, use = self._deferred.popleft()
        use([tensor.cpu() for tensor in tensors])

    def is_fresh(self) -> bool:
        """Whether the file tells well enough where a process that is killed now has been."""
        return self.status.site != schema.NO_SITE and time.monotonic() - self._synced < _FRESH_SECONDS

    def sync(self, *, urgent: bool = False) -> None:
        """Bring the file up to date. Under `record`, events wait for up to half a second unless it is urgent."""
        if self._writer is None:
            self._writer = self._open()
            self.note_hooks()
        now = self._synced = time.monotonic()
        if urgent or _job.checking or now - self._flushed > _FLUSH_SECONDS:
            self._flushed = now
            self._writer.flush()
        here = position.instances.get(self.replica)
        if here is not None:
            self.status.steps, self.status.backwards, self.status.samples = here.steps, here.backwards, here.samples
        self.status.milliseconds = time.time_ns() // 1_000_000
        self._writer.set_status(self.status)

    def _open(self) -> Writer:
        writer = Writer(Path(_job.folder), f"process-{os.getpid()}")
        writer.add(
            schema.Process(
                pid=os.getpid(),
                host=socket.gethostname(),
                started=time.time(),
                command=redact(sys.argv),
                torch=str(torch.__version__),
                rank=_number("RANK"),
                world=_number("WORLD_SIZE"),
                restart=sum(_number(name) or 0 for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")),
                replica=self.replica,
                launch=_job.launch,
                is_checked=_job.checking,
            )
        )
        for event in self._early:
            writer.add(event)
        self._early.clear()
        return writer

    def give_up(self, error: Exception) -> None:
        """Training goes on without the recorder."""
        self.off = Recorder.any_is_off = True
        reason = f"{type(error).__name__}: {error.strerror}" if isinstance(error, OSError) else type(error).__name__
        say(f"recording stopped in process {os.getpid()} ({reason}); training goes on")
        if _job.checking:
            say("".join(traceback.format_exception(error)))
        try:
            self.note("fault", f"the recorder turned itself off at step {position().steps} ({reason})")
            self.status.ended = "off"
            self.sync(urgent=True)
        except (OSError, ValueError):
            pass


recorder = PerReplica(Recorder)


def _start_afresh() -> None:
    recorder.instances.clear()


def guarded(observe: Callable[P, T]) -> Callable[P, T | None]:
    """A fault in `observe` turns the recorder off, and never reaches the script."""

    @functools.wraps(observe)
    def safely(*args: P.args, **kwargs: P.kwargs) -> T | None:
        if Recorder.any_is_off and recorder().off:
            return None
        try:
            return observe(*args, **kwargs)
        except Exception as error:
            recorder().give_up(error)
            return None

    return safely


def redact(argv: Sequence[str]) -> str:
    """Keeps the script's name, the names of options, and small numbers. Any other value may be a secret."""
    words = [PurePath(argv[0]).name] if argv else []
    sensitive = False
    for word in argv[1:]:
        key, equals, value = word.partition("=")
        if sensitive:
            words.append(_HIDDEN)
        elif equals and value.strip("=") and _KEY.fullmatch(key):
            harmless = _SMALL_NUMBER.fullmatch(value) and not _SENSITIVE.search(key)
            words.append(f"{key}={value if harmless else _HIDDEN}")
        else:
            words.append(word if _NAME.fullmatch(word) or _SMALL_NUMBER.fullmatch(word) else _HIDDEN)
        sensitive = bool(_NAME.fullmatch(word) and _SENSITIVE.search(word))
    return " ".join(words)
