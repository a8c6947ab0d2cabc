"""Notices checkpoints being saved and loaded, and holds the run still at the one that it is to be restarted from."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Call, Layer, intercept, together
from samerun._agent.loop import steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import ending
from samerun._agent.recorder.recording import recorder
from samerun._agent.restart.kept_tensors import Keeping
from samerun._agent.restart.snapshots import Snapshots
from samerun._agent.user_code import user_stack
from samerun._core.jobs import RestartWatch
from samerun._core.record import schema
from samerun._tensors.exchange import propose, proposed

_COMPARED_STEPS = 8
# A long script that never saves must not be trained to its end.
_MOST_STEPS_TO_A_CHECKPOINT = 10_000
_DISTRIBUTED = "torch.distributed.checkpoint"
_SAVES = (
    "torch.serialization:save",
    "safetensors.torch:save_file",
    f"{_DISTRIBUTED}.state_dict_saver:save",
    f"{_DISTRIBUTED}.state_dict_saver:async_save",
)
_LOADS = ("torch.serialization:load", "safetensors.torch:load_file")


class _Checkpoints:
    def __init__(self, folder: Path, step: int | None) -> None:
        self.folder, self.step = folder, step
        self.moments = Snapshots()
        self.keeping = Keeping(self._follows_checkpoint)
        self.last_step = _COMPARED_STEPS if step is None else None
        self.latest = 0
        self.unfinished: list[Any] = []
        self.noted: set[tuple[Any, ...]] = set()

    def save(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        step = position().steps
        if step and self.last_step is None and thread.fetch is None:
            self._note("save", "")
            self.keeping.forget()
            (self.folder / f"saved-{step}").touch()
            if self.step is not None and step >= self.step:
                propose(self.folder / "checkpoint", str(step))
        result = call(*args, **kwargs)
        pending = getattr(result, "upload_completion", result)
        if hasattr(pending, "add_done_callback"):
            self.unfinished = [*self.unfinished[-4:], pending]
        return result

    def load(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not position().steps and thread.fetch is None:
            names = (getattr(value, "name", value) if hasattr(value, "read") else value for value in args)
            paths = [name for name in (*names, kwargs.get("checkpoint_id")) if isinstance(name, str | os.PathLike)]
            self._note("load", Path(paths[0]).name if paths else "")
            self.keeping.forget()
        return call(*args, **kwargs)

    def _note(self, action: Any, name: str) -> None:
        stack = user_stack()
        key = action, position().steps, stack, name
        if stack and key not in self.noted and len(self.noted) < 4096:
            self.noted.add(key)
            recorder().add(schema.Checkpoint(action, position().steps, recorder().site(stack), name))

    def _follows_checkpoint(self) -> bool:
        step = position().steps
        return step == 0 if self.step is None else (self.folder / f"saved-{step}").exists()

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients have been reduced, so every rank is past what it does between two steps, such as saving."""
        step = position().steps
        if (self.folder / f"saved-{step}").exists():
            self.latest = step
        kept = self.keeping.describe() if self.last_step is not None or self._follows_checkpoint() else []
        self.moments.write(optimizer, detailed=step < self.latest + _COMPARED_STEPS, kept=kept)
        # A slow rank may hear of the checkpoint while it is still in the step before it.
        if self.last_step is None and step >= int(proposed(self.folder / "checkpoint") or step + 1):
            self.last_step = step + _COMPARED_STEPS
            self._pause()

    def _pause(self) -> None:
        for pending in self.unfinished:
            with contextlib.suppress(Exception):
                pending.result()
        (self.folder / f"paused-{os.getpid()}").touch()
        while not (self.folder / "go").exists():
            time.sleep(0.01)

    def after_update(self) -> None:
        if position().steps >= (self.last_step or (self.step or 0) + _MOST_STEPS_TO_A_CHECKPOINT):
            ending.stop()
        elif self.step is not None and position().steps - 1 + _COMPARED_STEPS == self.last_step:
            self.keeping.follow_influence()


def install(job: RestartWatch) -> None:
    checkpoints = _Checkpoints(Path(job.folder), job.step)
    with together():
        for target in _SAVES:
            intercept(target, Layer.RECORDER, checkpoints.save)
        for target in (*_LOADS, f"{_DISTRIBUTED}.state_dict_loader:load"):
            intercept(target, Layer.RECORDER, checkpoints.load)
    steps.gradients_ready.connect(checkpoints.before_update)
    steps.step_counted.connect(checkpoints.after_update)
