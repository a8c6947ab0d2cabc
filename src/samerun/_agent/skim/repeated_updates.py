"""What a loop does to optimizers and schedulers in each turn: watched for a few turns, then done for many at once."""

import itertools
import math
from typing import Any

from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.recorder import signatures
from samerun._agent.skim.session import Session
from samerun._tensors import exchange
from samerun._tensors.schedulers import is_memoryless, rates_of

_SCHEDULERS = ("LRScheduler", "SequentialLR", "ChainedScheduler", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau")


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
