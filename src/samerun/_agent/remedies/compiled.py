"""Tells when compiled code is running, whose draws and operators no remedy can reach.

A check runs that code eagerly, but through the same entry. So it cures no more than a real run does.
"""

import threading
from collections.abc import Callable
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import Signal


class _Depth(threading.local):
    calls = 0


_depth = _Depth()
entered: Signal[[]] = Signal()


def is_running() -> bool:
    return _depth.calls > 0


def _enter() -> Callable[[], None]:
    _depth.calls += 1
    entered()
    return _leave


def _leave() -> None:
    _depth.calls -= 1


def _build(call: Call, context: Any, /, *args: Any, **kwargs: Any) -> None:
    call(context, *args, **kwargs)
    context.enter_exit_hooks.append(_enter)


def install() -> None:
    intercept("torch._dynamo.eval_frame:OptimizeContext.__init__", Layer.REMEDY, _build)
