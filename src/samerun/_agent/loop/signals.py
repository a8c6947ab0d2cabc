"""Announcements, and state that is kept apart for each replica."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept

P = ParamSpec("P")
T = TypeVar("T")
_changing = threading.Lock()
_INHERITED = "_samerun_replica"


class Signal(Generic[P]):
    def __init__(self) -> None:
        # Replaced as a whole, so that a listener may come or go during an announcement.
        self.listeners: tuple[Callable[P, None], ...] = ()

    def connect(self, listener: Callable[P, None]) -> None:
        if listener not in self.listeners:
            with _changing:
                self.listeners = tuple(dict.fromkeys((*self.listeners, listener)))

    def release(self, listener: Callable[P, None]) -> None:
        """Saves a call in every step. Replicas that are threads share their listeners, so there it stays."""
        if thread.replica is None:
            self.listeners = tuple(other for other in self.listeners if other is not listener)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self.listeners:
            listener(*args, **kwargs)


# Whoever listens here deals with a fault in following the loop, and the script goes on. With no listener it is raised.
faulted: Signal[[Exception]] = Signal()


def contained(follow: Callable[P, T]) -> Callable[P, T | None]:
    @functools.wraps(follow)
    def safely(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return follow(*args, **kwargs)
        except Exception as error:
            if not faulted.listeners:
                raise
            faulted(error)
            return None

    return safely


class _Thread(threading.local):
    # XLA runs replicas as threads. Any other thread works for the replica that started it.
    replica: str | None = None
    module_depth = 0
    fetch: Any = None
    drawing = False
    # While samerun builds a model for its own use, which must not count among the script's.
    sketching = False

    def __init__(self) -> None:
        self.replica = getattr(threading.current_thread(), _INHERITED, None)


thread = _Thread()


class PerReplica(Generic[T]):
    """Call it for the calling replica's own instance."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self.instances: dict[str | None, T] = {}

    def __call__(self) -> T:
        try:
            return self.instances[thread.replica]
        except KeyError:
            return self.instances.setdefault(thread.replica, self._build())


class Position:
    """How far a replica has come."""

    def __init__(self) -> None:
        self.steps = 0
        self.backwards = 0
        self.samples = 0
        self.stepping = self.skipping = False
        # Backward calls since the last optimizer step.
        self.micro_batch = 0


position = PerReplica(Position)


def _enter_replica(call: Call, device: str, /) -> Any:
    if threading.current_thread() is not threading.main_thread():
        thread.replica = device
    return call(device)


def _start_thread(call: Call, started: threading.Thread, /) -> None:
    if thread.replica is not None:
        setattr(started, _INHERITED, thread.replica)
    call(started)


def install() -> None:
    intercept("threading:Thread.start", Layer.RECORDER, _start_thread)
    intercept(xla.ENTERING_A_REPLICA, Layer.RECORDER, _enter_replica)
