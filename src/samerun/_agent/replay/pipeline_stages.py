"""Tells a pipeline's later stages which of a batch's samples they are at, since only activations reach them."""

from typing import Any

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models
from samerun._agent.loop.batches import feed
from samerun._agent.loop.signals import thread
from samerun._agent.replay import stage


def _forward(call: Call, own: Any, /, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
    if (batch := feed().current()) is not None and own.chunks:
        # As `tensor_split` cuts it.
        size, longer = divmod(batch.size, own.chunks)
        start, stop = (number * size + min(number, longer) for number in (fwd_chunk_id, fwd_chunk_id + 1))
        batch.part = range(start, stop)
    return call(own, fwd_chunk_id, *args, **kwargs)


def _unseen(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """A stage first calls its module to learn the shapes, on values that mean nothing."""
    was_drawing, thread.drawing = thread.drawing, True
    thread.module_depth += 1
    try:
        return call(*args, **kwargs)
    finally:
        thread.module_depth -= 1
        thread.drawing = was_drawing


def install() -> None:
    models.aliases.update(stage.told.aliases)
    if stage.told.pipelines:
        intercept(manifest.STAGE_FORWARD, Layer.REPLAY, _forward)
        intercept(manifest.STAGE_REHEARSAL, Layer.REPLAY, _unseen)
