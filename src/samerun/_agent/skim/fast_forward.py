"""Jumps over steps that would all do the same: to the end of a plain loop's pass, or within a framework's loop.

What the loop does to optimizers and schedulers is watched for a few turns, and then done for many at once.
"""

import itertools
import math
import threading
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from samerun._agent.frameworks.base import Loop
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.batches import Pass
from samerun._agent.loop.signals import position
from samerun._agent.recorder import signatures
from samerun._agent.recorder.recording import recorder
from samerun._agent.skim import control_flow
from samerun._agent.skim.reading import Reading, Readings
from samerun._agent.skim.session import Session
from samerun._tensors import exchange
from samerun._tensors.schedulers import is_memoryless, rates_of

_SCHEDULERS = ("LRScheduler", "SequentialLR", "ChainedScheduler", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau")

_WATCHED_TURNS = 8
_FEWEST_BATCHES = 32
_FEWEST_STEPS = 64
_LONGEST_PAUSE = 256
# Frameworks read ahead, so a leap lands this many steps before anything that must happen.
_MARGIN = 3
_EVALUATIONS = 2
# About what a framework's loop does in a second when it is skimmed.
_STEPS_A_SECOND = 250


class Turns:
    """For each watched turn, the optimizers and schedulers that were stepped."""

    def __init__(self) -> None:
        self.actions: list[list[Any]] = []
        self.by_hand = False
        # By parameter groups, which a framework's wrapper shares with its optimizer.
        self._rates: dict[int, list[float]] = {}

    @property
    def are_alike(self) -> bool:
        first = self.actions[0]
        steps_once = any(isinstance(action, Optimizer) for action in first) and len(set(first)) == len(first)
        return steps_once and not self.by_hand and all(actions == first for actions in self.actions)

    def within(self, steps: float) -> float:
        """How many whole turns fit into so many steps."""
        each = sum(isinstance(action, Optimizer) for action in self.actions[0])
        return steps if math.isinf(steps) else max(steps // each, 0)

    def note(self, action: Any, optimizer: Optimizer) -> None:
        self.actions[-1].append(action)
        # A rate that has moved since its scheduler left it was set by hand.
        self.by_hand |= self._rates.setdefault(id(optimizer.param_groups), rates_of(optimizer)) != rates_of(optimizer)

    def scheduled(self, optimizer: Optimizer) -> None:
        self._rates[id(optimizer.param_groups)] = rates_of(optimizer)


class Routine:
    def __init__(self, session: Session, ranks: list[int] | None) -> None:
        self.watched: Turns | None = None
        self._session, self._ranks = session, ranks or range(exchange.world())
        self._ticking = False
        self._votes = itertools.count()
        session.stepping.connect(self._note_step)
        for name in _SCHEDULERS:
            intercept(f"torch.optim.lr_scheduler:{name}.step", Layer.SKIM, self._tick)

    def is_agreed(self, vote: object) -> bool:
        """Where the loop makes collective calls, either all ranks leap alike or none does."""
        if exchange.world() == 1:
            return True
        topic = self._session.folder / f"leap-{next(self._votes)}"
        agreed = exchange.unanimous(topic, str(vote), self._ranks, self._session.deadline)
        if agreed is None:
            self._session.give_up("the ranks do not keep in step")
        return bool(agreed)

    def repeat(self, turns: Turns, times: int) -> None:
        session, actions = self._session, turns.actions[0]
        optimizers = [action for action in actions if isinstance(action, Optimizer)]
        schedulers = [action for action in actions if action not in optimizers]
        memoryless = len(schedulers) == 1 and is_memoryless(schedulers[0])
        while times:
            unseen = min(times - 1, *map(session.unrecorded_steps, optimizers))
            for optimizer in optimizers:
                session.credit(optimizer, unseen)
            ticks = min(unseen, 1) if memoryless else unseen
            if memoryless:
                schedulers[0].last_epoch += unseen - ticks
            for _ in range(ticks):
                for scheduler in schedulers:
                    scheduler.step()
            for action in actions:
                session.step(action) if action in optimizers else action.step()
            times -= unseen + 1
        signatures.attend()
        if not session.event.leapt:
            session.amend(leapt=True)

    def _note_step(self, optimizer: Optimizer) -> None:
        if self.watched is not None:
            self.watched.note(optimizer, optimizer)

    def _tick(self, call: Call, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (turns := self.watched) is None or self._ticking:
            return call(scheduler, *args, **kwargs)
        turns.note(scheduler, scheduler.optimizer)
        turns.by_hand |= bool(args or kwargs) or not type(scheduler).step.__module__.startswith("torch.")
        self._ticking = True
        try:
            return call(scheduler, *args, **kwargs)
        finally:
            self._ticking = False
            turns.scheduled(scheduler.optimizer)


@dataclass
class _RunUp:
    regular: bool
    counters: dict[str, int]
    collectives: int
    turns: Turns = field(default_factory=Turns)
    decided: bool = False


class PlainLeaps:
    """Ends a pass of `for batch in loader` after a few batches, or moves it on to just before the next real steps."""

    def __init__(self, session: Session, routine: Routine, readings: Readings) -> None:
        self._session, self._routine = session, routine
        readings.repeating.connect(self._before_batch)

    def _before_batch(self, reading: Reading, source: Pass) -> None:
        if reading.run_up is None:
            # A thread that reads ahead keeps no pace with the steps, so the ranks would not vote at the same ones.
            if threading.current_thread() is not threading.main_thread():
                return
            regular = reading.batches_left() >= _FEWEST_BATCHES and control_flow.reads_to_the_end(source.loader)
            reading.run_up = _RunUp(regular, control_flow.counters() if regular else {}, recorder().status.collectives)
            self._routine.watched = reading.run_up.turns
        run_up: _RunUp = reading.run_up
        if run_up.decided:
            return
        if len(run_up.turns.actions) < _WATCHED_TURNS:
            run_up.turns.actions.append([])
            return
        run_up.decided, self._routine.watched = True, None
        able = run_up.regular and run_up.turns.are_alike and run_up.counters == control_flow.counters()
        # One turn is kept for the batch that is being asked for.
        most = run_up.turns.within(self._session.free_steps()) - 1 if able else 0
        if (run_up.collectives == recorder().status.collectives or self._routine.is_agreed(most)) and most > 0:
            self._routine.repeat(run_up.turns, reading.skip_at_most(most))


class FrameworkLeaps:
    """Moves a framework's own counters on too, so that it ends its epochs and its run, and evaluates, by itself.

    When to decide depends on the count of steps alone, so all ranks vote at the same steps.
    """

    def __init__(self, session: Session, routine: Routine, readings: Readings, loop: Loop) -> None:
        self._session, self._routine, self._readings = session, routine, readings
        self._follow(loop)
        session.step_begins.connect(self._before_step)
        session.fell_asleep.connect(self._watch_afresh)

    def _follow(self, loop: Loop) -> None:
        self._loop, self._is_steered = loop, loop.needs_every_step() or control_flow.act_on_the_step(loop)
        self._evaluations: set[int] = set()
        self._watch_afresh()

    def _watch_afresh(self) -> None:
        self._pause = self._countdown = _WATCHED_TURNS

    def _before_step(self, optimizer: Optimizer) -> None:
        if not self._loop.steps(optimizer):
            if (loop := control_flow.framework_loop()) is None or not loop.steps(optimizer):
                return
            self._follow(loop)
        routine = self._routine
        if self._countdown == 0:
            assert routine.watched is not None
            turns, routine.watched = routine.watched, None
            is_free = turns.are_alike and not self._is_steered and self._loop == control_flow.framework_loop()
            steps = self._free_steps(turns) if is_free else 0
            leaps = routine.is_agreed(steps) and steps > 0
            if leaps:
                self._leap(turns, steps)
            self._pause = self._countdown = _WATCHED_TURNS if leaps else min(2 * self._pause, _LONGEST_PAUSE)
        if self._countdown == _WATCHED_TURNS:
            routine.watched = Turns()
        if routine.watched is not None:
            routine.watched.actions.append([])
        self._countdown -= 1

    def _free_steps(self, turns: Turns) -> int:
        loop, reading = self._loop, self._readings.latest
        limits = [loop.steps_left(), turns.within(self._session.free_steps())]
        if isinstance(loop.dataset(), IterableDataset):
            # Where a stream ends is then never seen, so it is only leapt over where it could not be read in time.
            if not (
                self._session.event.unread_stream or self._steps_wanted() > _STEPS_A_SECOND * self._session.seconds
            ):
                return 0
        elif reading is not None and reading.is_repeating:
            limits.append(reading.batches_left() // loop.accumulation)
        else:
            return 0
        if (evaluation := loop.next_evaluation()) is not None:
            step, ahead = evaluation
            if len(self._evaluations) < _EVALUATIONS or step in self._evaluations:
                self._evaluations.add(step)
                limits.append(ahead)
        steps = min(limits) - _MARGIN
        return int(steps) if _FEWEST_STEPS <= steps < float("inf") else 0

    def _steps_wanted(self) -> int:
        steps, real_steps = self._loop.steps_to_end(), self._session.real_steps
        return steps if real_steps is None else min(steps, real_steps.last_start - position().steps)

    def _leap(self, turns: Turns, steps: int) -> None:
        if not isinstance(self._loop.dataset(), IterableDataset):
            assert self._readings.latest is not None
            self._readings.latest.skip(steps * self._loop.accumulation)
        elif not self._session.event.unread_stream:
            self._session.amend(unread_stream=True)
        self._routine.repeat(turns, steps)
        self._loop.advance(steps)
