"""Decides at which step the real training ends, and whether skimming can take over from there."""

import collections
import time
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from samerun._agent.hooks.intercept import together
from samerun._agent.loop import batches, loaders, models, steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import collectives, ending
from samerun._agent.recorder.recording import recorder
from samerun._agent.skim import control_flow, fast_forward, forwards, updates
from samerun._agent.skim.fast_forward import Routine
from samerun._agent.skim.reading import Readings
from samerun._agent.skim.session import Session
from samerun._agent.skim.wake_up import RealSteps
from samerun._core.jobs import Skim
from samerun._core.record import schema
from samerun._tensors import exchange
from samerun._tensors.access import is_distributed, is_lazy, is_sharded

_FEWEST_STEPS = 4
# Ranks that reduce their gradients are at most a step apart, so all hear of a proposal before its step.
_NOTICE_STEPS = 2
# A process that waits for its loader's workers, or for a busy machine, uses little CPU time itself.
_WALL_TIME_FACTOR = 3
_ROUTINE_SHARE = 0.3


class _Watch:
    def __init__(self, limits: Skim) -> None:
        self.limits = limits
        self.began: tuple[float, float] | None = None
        self.first_forward: float | None = None
        self.real_steps = None if limits.real_steps is None else RealSteps(limits.real_steps)
        self.stays_real = False
        self.proposal: str | None = None
        self.joined = False
        self.trains_until: float | None = None
        self.modes: set[forwards.Mode] = set()
        self.steps_with: collections.Counter[forwards.Mode] = collections.Counter()

    def forward(self, forward: steps.Forward) -> None:
        self.modes.add(forwards.mode_of(forward.module))
        if self.first_forward is None and forward.with_gradients:
            self.first_forward = time.monotonic()

    def wrapper(self, wrapper: nn.Module) -> None:
        self.joined |= getattr(vars(wrapper).get("_join_config"), "enable", False)

    def step(self) -> None:
        if recorder().off or Session.current is not None:
            return
        self._count_modes()
        cause = self._cause()
        if thread.replica is not None:
            if cause:
                _stop("replicas that are threads cannot be skimmed")
            return
        if self.proposal is None:
            self.proposal = self._agree(cause)
        if self.proposal is not None:
            step, cause = self.proposal.split()
            if position().steps >= int(step):
                self._take_over(late=position().steps > int(step), slow=cause == "time")

    def step_in_range(self, optimizer: Optimizer) -> None:
        real = self.real_steps
        if real is None or self.stays_real or recorder().off or thread.replica is not None:
            return
        self._count_modes()
        real.note_step(optimizer)
        real.note_held_batches()
        if position().steps >= real.start:
            return
        if obstacle := _obstacle(self.joined) if self.limits.skim_seconds else "no time was given to it":
            self.stays_real = True
            recorder().note("skim", f"The steps between the real ones were not skimmed: {obstacle}.")
        elif Session.current is None:
            self._begin(slow=False)
        else:
            Session.current.settle()

    def _count_modes(self) -> None:
        self.steps_with.update(self.modes)
        self.modes.clear()

    def _cause(self) -> str | None:
        here, now = position(), (time.thread_time(), time.monotonic())
        self.began = self.began or now
        if here.steps < _FEWEST_STEPS:
            return None
        # A loop whose samples cannot be counted is bounded by its steps.
        if max(here.samples * exchange.world(), here.steps) >= self.limits.samples:
            return "samples"
        spent = max(now[0] - self.began[0], (now[1] - self.began[1]) / _WALL_TIME_FACTOR)
        return "time" if 0 < self.limits.train_seconds <= spent else None

    def _agree(self, cause: str | None) -> str | None:
        own = f"{position().steps + _NOTICE_STEPS} {cause}" if cause else None
        if exchange.world() == 1:
            return own
        file = Path(self.limits.folder, "last-real-step")
        if own:
            exchange.propose(file, own)
        return exchange.proposed(file)

    def _train_on(self) -> None:
        """A lazy device cannot be skimmed, so it spends that time on real steps, which may reach the run's end."""
        self.trains_until = self.trains_until or time.monotonic() + self.limits.skim_seconds
        if time.monotonic() > self.trains_until:
            _stop("a lazy device cannot be skimmed")

    def _take_over(self, late: bool, slow: bool) -> None:
        if not self.limits.skim_seconds:
            if slow:
                recorder().note("skim", "Training is slow, so the observation was ended early (see --train-seconds).")
            ending.stop()
        if _has_a_lazy_device() and exchange.world() == 1:
            self._train_on()
            return
        if obstacle := "the ranks do not keep in step" if late else _obstacle(self.joined):
            _stop(obstacle)
        self._begin(slow)

    def _begin(self, slow: bool) -> None:
        now = time.monotonic()
        first = self.first_forward or (self.began[1] if self.began else now)
        event = schema.Skim(position().steps, slow, trained_seconds=now - first, began=time.time())
        session = Session(event, Path(self.limits.folder), self.limits.skim_seconds, self.real_steps)
        usual = {mode for mode, count in self.steps_with.items() if count >= _ROUTINE_SHARE * position().steps}
        with together():
            forwards.take_over(session, usual)
            updates.take_over(session)
            routine, readings = Routine(session, self.limits.ranks), Readings(session)
            if loop := control_flow.framework_loop():
                fast_forward.FrameworkLeaps(session, routine, readings, loop)
            else:
                fast_forward.PlainLeaps(session, routine, readings)
        session.settle()


def _has_a_lazy_device() -> bool:
    return any(is_lazy(held.tensor) for model in models.known_models() for held in model.tensors())


def _obstacle(joined: bool) -> str | None:
    """A forward pass that is left out on one rank must not be waited for by another."""
    known = models.known_models()
    tensors = [held.tensor for model in known for held in model.tensors()]
    kinds = {type(module).__name__ for model in known for _, module in model.modules()}
    if _has_a_lazy_device():
        return "a lazy device cannot be skimmed"
    if "SyncBatchNorm" in kinds or any(is_distributed(tensor) or is_sharded(tensor) for tensor in tensors):
        return "the model's forward pass makes collective calls"
    if collectives.is_parallel("pipeline"):
        return "a pipeline cannot be skimmed"
    if joined:
        return "ranks under `Join` cannot be skimmed"
    return None


def _stop(obstacle: str) -> None:
    recorder().note("skim", f"The rest of the run was not skimmed: {obstacle}.")
    ending.stop()


def install(limits: Skim) -> None:
    watch = _Watch(limits)
    steps.forward_begins.connect(watch.forward)
    steps.wrapper_called.connect(watch.wrapper)
    if watch.real_steps is None:
        steps.step_counted.connect(watch.step)
    else:
        updates.real_step_returned.connect(watch.step_in_range)
        loaders.pass_begun.connect(watch.real_steps.note_pass)
        batches.trained.connect(watch.real_steps.note_trained)
        steps.gradients_ready.connect(updates.note_used)
    updates.install()
