"""The guard as a callback for Lightning."""

import importlib
import math
import sys
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from samerun.guard.faults import Action, check_options
from samerun.guard.watching import Guard

# Lightning has two names, and a Trainer takes only the callbacks of its own.
_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_Callback: Any = importlib.import_module("pytorch_lightning" if _OLD_NAME else "lightning.pytorch").Callback


class LightningCallback(_Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[LightningCallback()])`. Once training has begun, `guard` holds the results."""

    def __init__(
        self, *, on_fault: Action = "warn", ignore: Collection[str] = (), group: "dist.ProcessGroup | None" = None
    ) -> None:
        check_options(on_fault, ignore)
        self._options = on_fault, ignore, group
        self.guard: Guard | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not trainer.optimizers:
            return
        optimizer = trainer.optimizers[0]
        scheduler, total_steps, first_pass = None, None, 0
        # With manual optimization, nothing says how many steps a batch takes.
        if module.automatic_optimization:
            scheduler = next((config.scheduler for config in trainer.lr_scheduler_configs), None)
            batches = trainer.num_training_batches
            if math.isfinite(batches) and trainer.global_step == 0:
                first_pass = batches // trainer.accumulate_grad_batches
            if scheduler is not None and 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
                total_steps = int(steps)
        # `training_step` need not call `forward`, so batches come from the hook below.
        self.guard = Guard(
            trainer.model, optimizer, scheduler, total_steps, first_pass, *self._options, hook_inputs=False
        )

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self.guard is not None:
            self.guard._see(batch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.guard is not None:
            self.guard.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def __getstate__(self) -> dict[str, Any]:
        # A copy or pickle of the module takes its trainer along, and the trainer its callbacks.
        return {**vars(self), "guard": None}
