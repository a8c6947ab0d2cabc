"""The guard as a callback for transformers' Trainer."""

from collections.abc import Collection
from typing import Any

import torch.distributed as dist
import transformers

from samerun.guard.faults import Action, check_options
from samerun.guard.watching import Guard


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[TrainerCallback()])`. Once training has begun, `guard` holds the results."""

    def __init__(
        self, *, on_fault: Action = "warn", ignore: Collection[str] = (), group: "dist.ProcessGroup | None" = None
    ) -> None:
        check_options(on_fault, ignore)
        self._options = on_fault, ignore, group
        self.guard: Guard | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A search for the batch size begins again without having ended.
        self.on_train_end(args, state, control)
        # For a data set without a length, Trainer makes up a huge number of epochs.
        has_epochs = 0 < state.num_train_epochs < 2**31 and state.global_step == 0
        first_pass = state.max_steps // state.num_train_epochs if has_epochs else 0
        model, optimizer, scheduler = parts["model"], parts["optimizer"], parts["lr_scheduler"]
        self.guard = Guard(model, optimizer, scheduler, state.max_steps, first_pass, *self._options)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.guard is not None:
            self.guard.close()
