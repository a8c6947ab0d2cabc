"""The counters of Trainer's and Lightning's loops. Each is asked as an optimizer step begins."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from samerun._agent.skim import control_flow, hooks


class FrameworkLoop(Protocol):
    @property
    def accumulation(self) -> int: ...

    def steps(self, optimizer: Optimizer) -> bool:
        """Unlike an optimizer that a callback keeps, perhaps on one rank only, or that of a later loop."""

    def is_steered(self) -> bool:
        """Whether something that the framework was given may act on a step that a leap would leave out."""

    def reads_a_stream(self) -> bool: ...

    def steps_to_end(self) -> int:
        """Zero unless a count of steps, and nothing else, ends the run."""

    def steps_left(self) -> float:
        """Until the framework's own counts end the epoch or the run."""

    def next_evaluation(self) -> tuple[int, int] | None:
        """Within an epoch: a number that tells it from the others, and how many steps ahead it is."""

    def advance(self, steps: int) -> None: ...


@dataclass
class _Trainer:
    _trainer: Any

    @property
    def accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def steps(self, optimizer: Optimizer) -> bool:
        return getattr(self._trainer.optimizer, "param_groups", None) is optimizer.param_groups

    def is_steered(self) -> bool:
        trainer = self._trainer
        # `state.epoch` comes from a local count, which a leap cannot move.
        if trainer.args.eval_strategy == "epoch" and trainer.args.eval_delay:
            return True
        return hooks.act_on_the_step([trainer, *trainer.callback_handler.callbacks])

    def reads_a_stream(self) -> bool:
        return isinstance(self._trainer.train_dataset, IterableDataset)

    def steps_to_end(self) -> int:
        return int(self.steps_left()) if self._trainer.args.max_steps > 0 else 0

    def steps_left(self) -> float:
        return float(self._trainer.state.max_steps - self._trainer.state.global_step)

    def next_evaluation(self) -> tuple[int, int] | None:
        state, args = self._trainer.state, self._trainer.args
        if args.eval_strategy != "steps":
            return None
        step = math.ceil(max(state.global_step + 1, args.eval_delay or 0) / state.eval_steps) * state.eval_steps
        return step, step - state.global_step

    def advance(self, steps: int) -> None:
        self._trainer.state.global_step += steps


@dataclass
class _Lightning:
    _loop: Any
    _trainer: Any

    @property
    def accumulation(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    def steps(self, optimizer: Optimizer) -> bool:
        return any(own.param_groups is optimizer.param_groups for own in self._trainer.optimizers[:1])

    def is_steered(self) -> bool:
        trainer, module = self._trainer, self._trainer.lightning_module
        if not module.automatic_optimization or len(trainer.fit_loop._combined_loader.flattened) > 1:
            return True
        if any(config.interval == "step" and config.frequency > 1 for config in trainer.lr_scheduler_configs):
            return True
        # A step that takes `dataloader_iter` fetches for itself.
        fetches = "DataLoaderIter" in type(trainer.fit_loop._data_fetcher).__name__
        by_time = getattr(trainer, "_val_check_time_interval", None) is not None
        return fetches or by_time or hooks.act_on_the_step([module, *trainer.callbacks])

    def reads_a_stream(self) -> bool:
        loader = self._trainer.fit_loop._combined_loader.flattened[0]
        return isinstance(getattr(loader, "dataset", None), IterableDataset)

    def steps_to_end(self) -> int:
        trainer = self._trainer
        by_epoch = any(config.interval == "epoch" for config in trainer.lr_scheduler_configs)
        if by_epoch or trainer.max_epochs not in (None, -1):
            return 0
        return max(int(trainer.max_steps - trainer.global_step), 0)

    def steps_left(self) -> float:
        trainer = self._trainer
        in_epoch = (trainer.num_training_batches - self._loop.batch_progress.current.ready) / self.accumulation
        return float(min(in_epoch, trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf))

    def next_evaluation(self) -> tuple[int, int] | None:
        trainer, progress = self._trainer, self._loop.batch_progress
        if not self._loop._should_check_val_epoch() or math.isinf(trainer.val_check_batch):
            return None
        done = (progress.total if trainer.check_val_every_n_epoch is None else progress.current).ready
        ahead = int(-done % trainer.val_check_batch)
        return progress.total.ready + ahead, ahead // self.accumulation

    def advance(self, steps: int) -> None:
        loop, batches = self._loop, steps * self.accumulation
        for progress, count in (
            (loop.batch_progress, batches),
            (loop.automatic_optimization.optim_progress.optimizer.step, steps),
        ):
            for tracker in (progress.total, progress.current):
                vars(tracker).update({stage: done + count for stage, done in vars(tracker).items()})
        loop._batches_that_stepped += steps
        self._trainer.fit_loop._data_fetcher.fetched += batches


def running() -> FrameworkLoop | None:
    """The loop that the caller is inside."""
    for frame in control_flow.frames():
        module, owner = frame.f_globals.get("__name__") or "", frame.f_locals.get("self")
        if module == "transformers.trainer" and hasattr(owner, "callback_handler"):
            return _Trainer(owner)
        if module.endswith(".loops.training_epoch_loop") and owner is not None:
            return _Lightning(owner, owner.trainer)
    return None
