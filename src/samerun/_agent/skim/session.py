"""The skimmed part of a run: its bounds, and the little of it that is recorded."""

import dataclasses
import math
import shutil
import time
from pathlib import Path
from typing import Any, ClassVar

from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.loop.signals import Signal, position
from samerun._agent.recorder import ending, optimizers
from samerun._agent.recorder import step_events as recorded
from samerun._agent.recorder.recording import recorder
from samerun._agent.skim.control_flow import may_leave_early
from samerun._agent.skim.wake_up import RealSteps
from samerun._core.record import schema
from samerun._tensors import schedulers

_SYNC_SECONDS = 0.25
# A script that saves every thousand steps now does so several times a second.
_MOST_DISK = 8 * 2**30


class Session:
    current: ClassVar["Session | None"] = None

    def __init__(self, event: schema.Skim, folder: Path, seconds: float, real_steps: RealSteps | None) -> None:
        Session.current = self
        self.real_steps = real_steps
        # Until `settle` is first called. Just before a range, all but the optimizers' steps may already be real.
        self.asleep, self.skips_updates = False, False
        self.fell_asleep: Signal[[]] = Signal()
        self.woke: Signal[[]] = Signal()
        self._woke_at = time.monotonic()
        self.folder, self.deadline = folder, time.monotonic() + seconds
        self.step_begins: Signal[[Optimizer]] = Signal()
        self.stepping: Signal[[Optimizer]] = Signal()
        # The latest batch is a real one, and not known to be for training.
        self.may_evaluate = False
        # Since the last backward pass, a model was given rows that no loader accounts for.
        self.has_loose_batch = False
        self.event = event
        self._here, self._record = position(), recorder()
        self._samples_per_step = self._here.samples / self._here.steps
        self._followed: dict[Optimizer, recorded.Followed | None] = {}
        self.seconds, self._next_sync = seconds, 0.0
        free = shutil.disk_usage(folder).free
        self._least_free = max(free // 2, free - _MOST_DISK)
        self.amend(may_leave_early=may_leave_early())

    def settle(self) -> None:
        """Between two steps: fall asleep or wake up, as the next one needs."""
        real, step = self.real_steps, self._here.steps
        self.skips_updates = real is None or step < real.start
        if self.asleep == (real is None or step < real.wakes_at):
            return
        self.asleep = not self.asleep
        if self.asleep:
            self.deadline += time.monotonic() - self._woke_at
            self.fell_asleep()
        else:
            self._woke_at = time.monotonic()
            self.woke()

    def replace(self, target: str, handler: Handler) -> None:
        """Intercept `target` for as long as the session is asleep."""

        def if_asleep(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            return handler(call, *args, **kwargs) if self.asleep else call(*args, **kwargs)

        intercept(target, Layer.SKIM, handler if self.real_steps is None else if_asleep)

    def free_steps(self) -> float:
        """How many may be left out before batches must be real again."""
        return math.inf if self.real_steps is None else self.real_steps.reads_from - self._here.steps

    def amend(self, **changes: Any) -> None:
        self.event = dataclasses.replace(self.event, **changes)
        self._record.add(self.event)
        self._record.sync()

    def give_up(self, reason: str) -> None:
        """Does not return."""
        self.amend(gave_up=reason)
        ending.stop()

    def keep_bounds(self) -> None:
        if (now := time.monotonic()) < self._next_sync:
            return
        self._next_sync = now + _SYNC_SECONDS
        self._record.sync()
        if not self.asleep:
            return
        if now > self.deadline:
            self.give_up(f"it took over {self.seconds:g} s (see --skim-seconds)")
        if shutil.disk_usage(self.folder).free < self._least_free:
            self.give_up("what the script writes was filling the disk")

    def step(self, optimizer: Optimizer) -> None:
        """Count a step that is left out, and record its learning rate."""
        here = self._here
        here.samples = round((here.steps + 1) * self._samples_per_step)
        if optimizer not in self._followed:
            self._meet(optimizer)
        if (followed := self._followed[optimizer]) is not None:
            recorded.write_unmeasured(optimizer, followed)
        here.steps += 1
        self.may_evaluate = False
        if self.real_steps is not None:
            here.micro_batch = 0
            self.real_steps.note_step(optimizer)
            self.settle()
        self.keep_bounds()

    def unrecorded_steps(self, optimizer: Optimizer) -> int:
        """How many of its next steps the record leaves out anyway."""
        followed = self._followed[optimizer]
        return 4096 if followed is None else recorded.left_out_from(followed.steps)

    def credit(self, optimizer: Optimizer, steps: int) -> None:
        self._here.steps += steps
        if (followed := self._followed[optimizer]) is not None:
            followed.steps += steps

    def _meet(self, optimizer: Optimizer) -> None:
        followed = recorded.followed(optimizer)
        doubt = "an optimizer took its first step while skimming" if followed is None else _doubt(optimizer)
        self._followed[optimizer] = None if doubt else followed
        if doubt:
            self.amend(schedule_doubt=doubt)


def asleep() -> bool:
    """Whether this step is being skimmed."""
    return Session.current is not None and Session.current.asleep


def is_near() -> bool:
    """Whether a batch that is fetched now may be trained on for real. A loader's worker cannot tell."""
    return Session.current is None or Session.current.free_steps() <= 0


def _doubt(optimizer: Optimizer) -> str:
    """Why the rates that a skim would show may not be those of the real run."""
    if not type(optimizer).__module__.startswith("torch."):
        return f"{type(optimizer).__name__} may have a schedule inside its `step`, which skimming leaves out"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimizer has hooks, which skimming leaves out"
    if schedulers.follows_a_metric(optimizers.scheduler_of(optimizer)):
        return "the schedule follows a metric, which stands still while skimming"
    return ""
