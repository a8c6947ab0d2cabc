"""The guard: follow the optimizer's steps, compare with the next rank, and report."""

import warnings
import weakref
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samerun._core.errors import SamerunError
from samerun._core.messages import drop_unwritten
from samerun._tensors import fingerprints, schedulers
from samerun.guard import peers
from samerun.guard.comparison import Comparison, Summary
from samerun.guard.faults import UNCHECKED, Action, Fault, GuardWarning, check_options
from samerun.guard.observer import BATCH_STEPS, NOISE_STEPS, Observer
from samerun.guard.schedule import ScheduleCheck

_EARLY_CHECKS = (1, 2, NOISE_STEPS, 8, 16, BATCH_STEPS, 64)
_CHECK_EVERY = 100
_MOST_UNANSWERED = 6


def watch(
    model: nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    on_fault: Action = "warn",
    ignore: Collection[str] = (),
    group: "dist.ProcessGroup | None" = None,
) -> "Guard":
    """Guard a training loop. Call it in every process just before the loop, with the model that the loop calls.

    `total_steps` and `steps_per_epoch` count optimizer steps. The first is needed to check `scheduler`, and the
    second to find ranks that each read all the data in an order of their own.
    """
    check_options(on_fault, ignore)
    if not isinstance(model, nn.Module):
        raise SamerunError(f"watch() needs the model first, not {type(model).__name__}")
    for name, steps in {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}.items():
        if steps is not None and not steps > 0:
            raise SamerunError(f"{name} must be a positive number of optimizer steps, not {steps}")
    if scheduler is not None and total_steps is None:
        raise SamerunError("to check the scheduler, watch() needs total_steps: the optimizer steps that the run takes")
    if _hookable(optimizer) is None:
        raise SamerunError(f"watch() needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return Guard(model, optimizer, scheduler, total_steps, steps_per_epoch or 0, on_fault, ignore, group)


def _hookable(optimizer: Any) -> torch.optim.Optimizer | None:
    inner = schedulers.innermost(optimizer)
    return inner if hasattr(inner, "_optimizer_step_post_hooks") else None


@dataclass
class _Watched:
    """Only the optimizer's hooks hold this, so a guard that is kept for its results keeps no model alive."""

    model: nn.Module | None
    schedule: ScheduleCheck | None = None


class Guard:
    """Made by `watch`. `faults` holds what it has found, and `unchecked` says what it could not look at."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        total_steps: int | None,
        first_pass_steps: int,
        on_fault: Action,
        ignore: Collection[str],
        group: "dist.ProcessGroup | None",
        hook_inputs: bool = True,
    ) -> None:
        self.faults: list[Fault] = []
        self.unchecked: list[str] = []
        self._on_fault, self._ignore = on_fault, set(ignore)
        watched = _Watched(model)
        self._watched = weakref.ref(watched)
        self._first_pass_steps = first_pass_steps
        self._step = self._listen_until = 0
        self._observed: list[dict[str, Any]] = []
        self._unanswered: dict[int, Summary] = {}
        self._summary: Summary | None = None
        self._posted: set[str] = set()
        self._is_active = False
        self._board = self._observer = None
        group = group or peers.replica_group(model)
        if (inner := _hookable(optimizer)) is None:
            self._skip(f"anything: {type(optimizer).__name__} takes no hooks")
            return
        if reason := peers.obstacle(model, group):
            self._skip(f"the ranks against each other: {reason}")
        elif board := peers.open_board(group):
            self._start = fingerprints.of_weights(model)
            self._board, self._observer = board, Observer(model, hook_inputs)
            ranks = [dist.get_global_rank(group, rank) if group else rank for rank in (board.rank, board.peer)]
            self._comparison = Comparison((ranks[0], ranks[1]), known_replicas=group is not None)
        processes = dist.get_world_size(group) if self._board else 1
        if scheduler is not None and total_steps and "schedule-horizon" not in ignore:
            watched.schedule = ScheduleCheck(scheduler, total_steps, processes)
        inner.register_step_pre_hook(self._hook(self._before_step, watched))
        inner.register_step_post_hook(self._hook(self._after_step, watched))
        self._is_active = True

    def close(self) -> None:
        """Stop watching, and warn of what the last steps showed. It never raises: the other ranks may be done."""
        if self._is_active:
            self._report(self._safely(self._last_look), "warn", alone=True)
        self._detach()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _see(self, batch: Any) -> None:
        if self._observer is not None:
            self._observer.see(batch)

    def _hook(
        self, action: Callable[[torch.optim.Optimizer, _Watched], list[Fault]], watched: _Watched
    ) -> Callable[..., None]:
        def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if self._is_active:
                self._report(self._safely(lambda: action(optimizer, watched)), self._on_fault)

        uncompiled: Callable[..., None] = torch.compiler.disable(hook)
        return uncompiled

    def _safely(self, action: Callable[[], list[Fault]]) -> list[Fault]:
        try:
            return action()
        except GuardWarning:
            # The job has asked for warnings to be errors.
            raise
        except Exception as error:
            self._detach()
            self._skip(f"anything after step {self._step}: {type(error).__name__}: {error}")
            return []

    def _before_step(self, optimizer: torch.optim.Optimizer, watched: _Watched) -> list[Fault]:
        assert watched.model is not None
        step = self._step + 1
        if self._board is not None and (step in _EARLY_CHECKS or step % _CHECK_EVERY == 0):
            rates = schedulers.rates_of(optimizer)
            self._summary = {"step": step, "weights": fingerprints.of_weights(watched.model), "rates": rates}
            if step == 1:
                self._summary["start"] = self._start
        return []

    def _after_step(self, _: torch.optim.Optimizer, watched: _Watched) -> list[Fault]:
        self._step += 1
        if self._observer is not None:
            self._observe(self._observer)
        found = self._consult() if self._summary or self._step <= self._listen_until else []
        misfit = watched.schedule and watched.schedule.after_step(self._step)
        return [*found, misfit] if misfit else found

    def _observe(self, observer: Observer) -> None:
        self._observed.append(asdict(observer.finish(self._step, self._step <= self._first_pass_steps)))
        if self._step == NOISE_STEPS and not observer.steps_with_rows:
            self._skip("samples or noise: the model's forward() got no tensors in training mode, outside compiled code")
        elif self._step == NOISE_STEPS and not observer.sees_noise:
            self._skip("noise: the model is compiled")
        if self._step == BATCH_STEPS:
            observer.stop()
            self._observer = None

    def _consult(self, closing: bool = False) -> list[Fault]:
        """A summary is posted in one step and judged in the next, and its faults are due in the one after.

        Reducing the gradients in between keeps the ranks in step, so all of them raise at the same point.
        """
        if (board := self._board) is None:
            return []
        earlier = list(self._unanswered)
        if self._summary is not None:
            self._unanswered[self._step] = {**self._summary, "steps": self._observed}
            board.post_summary(self._step, self._unanswered[self._step])
            self._summary, self._observed, self._listen_until = None, [], self._step + 4
        board.exchange(earlier)
        found = []
        for step in filter(board.summaries.__contains__, earlier):
            found += self._comparison.add(self._unanswered.pop(step), board.summaries.pop(step))
        if new := [fault for fault in found if fault.code not in self._posted | self._ignore]:
            for fault in new:
                self._posted.add(fault.code)
                board.post_fault(fault.code, {"message": fault.message, "due": self._step + 1})
            board.exchange()
        if self._comparison.is_model_parallel:
            self._stop_comparing("they seem to hold parts of one model, so pass the data-parallel `group`")
        elif board.error is not None and not closing:
            self._stop_comparing(f"the process group's store failed: {board.error}")
        elif len(self._unanswered) > _MOST_UNANSWERED:
            self._stop_comparing(f"rank {board.peer} of the group has not answered; it needs the guard too")
        notes = board.faults.copy().items()
        due = [Fault(code, note["message"]) for code, note in notes if closing or note["due"] <= self._step]
        return due + new if closing else due

    def _last_look(self) -> list[Fault]:
        # A rank that has heard all it asked for keeps quiet, since the store's host may have left.
        return self._consult(closing=True) if self._unanswered or self._step < self._listen_until else []

    def _report(self, found: list[Fault], action: Action, alone: bool = False) -> None:
        known = self._ignore | {fault.code for fault in self.faults}
        new = list({fault.code: fault for fault in found if fault.code not in known}.values())
        self.faults += new
        if new and action == "raise":
            self._detach()
            raise SamerunError("\n".join(map(str, new)))
        # One warning is enough, unless no step is left in which the first rank would hear of the fault.
        if alone or self._board is None or self._board.rank == 0:
            for fault in new:
                _warn(str(fault))

    def _skip(self, what: str) -> None:
        self.unchecked.append(what)
        if UNCHECKED not in self._ignore:
            _warn(f"[{UNCHECKED}] samerun's guard cannot check {what}")

    def _stop_comparing(self, reason: str) -> None:
        self._stop_observing()
        self._board = None
        self._skip(f"the ranks against each other: {reason}")

    def _stop_observing(self) -> None:
        if self._observer is not None:
            self._observer.stop()
        self._observer = None

    def _detach(self) -> None:
        self._stop_observing()
        # The optimizer may be looping over its hooks right now, so they stay and do nothing.
        self._is_active = False
        if (watched := self._watched()) is not None:
            watched.model = watched.schedule = None


def _warn(text: str) -> None:
    warnings.warn(text, GuardWarning, stacklevel=1)
    drop_unwritten()
