"""Follows batches that a thread reads ahead, to where the training thread takes them."""

import threading
from typing import Any

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.batches import feed
from samerun._agent.loop.signals import thread


def _take(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    taken = call(*args, **kwargs)
    if thread.fetch is None and not thread.module_depth and (fed := feed()).trainer is threading.current_thread():
        fed.taking()
    return taken


def install() -> None:
    for target in manifest.TAKING:
        intercept(target, Layer.RECORDER, _take)
