"""Ends a training pass at once, where every batch that is left would do the same to optimizers and schedulers."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop.batches import Pass
from samerun.probe.recorder import recorder
from samerun.skim import agreement, control_flow
from samerun.skim.session import Session

_WATCHED_BATCHES = 8
_FEWEST_BATCHES = 32
_SCHEDULERS = ("LRScheduler", "SequentialLR", "ChainedScheduler", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau")
# Their rate is a function of the count alone, so the ticks in between need not be made.
_MEMORYLESS = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


@dataclass
class RunUp:
    """What the script did with a few batches of a pass: for each, the optimizers and schedulers that it stepped."""

    actions: list[list[Any]] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    collectives: int = 0
    regular: bool = True
    decided: bool = False


class Leaps:
    def __init__(self, session: Session, ranks: list[int] | None) -> None:
        self._session, self._ranks = session, ranks or range(agreement.world())
        self._watched: RunUp | None = None
        self._rates: dict[Optimizer, list[float]] = {}
        self._ticking = False
        self._votes = itertools.count()
        session.stepping.connect(self._note_step)
        for name in _SCHEDULERS:
            intercept(f"torch.optim.lr_scheduler:{name}.step", Layer.SKIM, self._tick)

    def is_ready(self, run_up: RunUp, source: Pass) -> bool:
        """Asked before each batch."""
        if run_up.decided:
            return False
        if not run_up.actions:
            run_up.regular = _is_long(source) and control_flow.reads_to_the_end(source.loader)
            run_up.counters = control_flow.counters() if run_up.regular else {}
            run_up.collectives = recorder().status.collectives
            self._watched = run_up
            self._rates.clear()
        if len(run_up.actions) < _WATCHED_BATCHES:
            run_up.actions.append([])
            return False
        run_up.decided, self._watched = True, None
        first = run_up.actions[0]
        able = run_up.regular and any(isinstance(action, Optimizer) for action in first)
        able = able and all(actions == first for actions in run_up.actions) and len(set(first)) == len(first)
        able = able and run_up.counters == control_flow.counters()
        if agreement.world() == 1 or run_up.collectives == recorder().status.collectives:
            return able
        # The loop's body makes collective calls, so either all ranks leave it or none.
        topic = self._session.folder / f"leap-{next(self._votes)}"
        agreed = agreement.unanimous(topic, str(able), self._ranks, self._session.deadline)
        if agreed is None:
            self._session.give_up("the ranks do not keep in step")
        return able and bool(agreed)

    def leap(self, run_up: RunUp, batches: int) -> None:
        session, actions = self._session, run_up.actions[0]
        optimizers = [action for action in actions if isinstance(action, Optimizer)]
        schedulers = [action for action in actions if action not in optimizers]
        memoryless = len(schedulers) == 1 and type(schedulers[0]) in _MEMORYLESS
        while batches:
            unseen = min(batches - 1, *map(session.unrecorded_steps, optimizers))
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
            batches -= unseen + 1
        if not session.event.leapt:
            session.amend(leapt=True)

    def _note_step(self, optimizer: Optimizer) -> None:
        if self._watched is not None:
            self._note(self._watched, optimizer, optimizer)

    def _tick(self, call: Call, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._watched is None or self._ticking:
            return call(scheduler, *args, **kwargs)
        self._note(self._watched, scheduler, scheduler.optimizer)
        if args or kwargs or not type(scheduler).step.__module__.startswith("torch."):
            self._watched.regular = False
        self._ticking = True
        try:
            return call(scheduler, *args, **kwargs)
        finally:
            self._ticking = False
            self._rates[scheduler.optimizer] = _rates_of(scheduler.optimizer)

    def _note(self, run_up: RunUp, action: Any, optimizer: Optimizer) -> None:
        run_up.actions[-1].append(action)
        # A rate that has moved since its scheduler left it was set by hand.
        if self._rates.setdefault(optimizer, _rates_of(optimizer)) != _rates_of(optimizer):
            run_up.regular = False


def _is_long(source: Pass) -> bool:
    try:
        return len(source.loader) - source.delivered >= _FEWEST_BATCHES
    except TypeError:
        return False


def _rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
