"""Lightning and its Fabric, each under both of its names."""

import functools
import inspect
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

from samerun._agent.frameworks.base import Evaluations, Framework, Gpus, Loop, attributes, selves
from samerun._agent.hooks.intercept import Call, Layer, intercept

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_SANITY_CHECKS = tuple(f"{package}.trainer.trainer:Trainer._run_sanity_check" for package in _TRAINERS)
_EVALUATION_ENDS = tuple(f"{package}.loops.evaluation_loop:_EvaluationLoop._on_evaluation_end" for package in _TRAINERS)
_CONNECTORS = (
    *(f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__" for package in _TRAINERS),
    *(f"{package}.connector:_Connector.__init__" for package in _FABRICS),
)
_SETTINGS = """
    precision accumulate_grad_batches gradient_clip_val gradient_clip_algorithm max_epochs min_epochs max_steps
    min_steps limit_train_batches limit_val_batches limit_test_batches overfit_batches val_check_interval
    check_val_every_n_epoch num_sanity_val_steps reload_dataloaders_every_n_epochs fast_dev_run
"""
# Which of these it takes follows from the number of processes.
_PLAIN_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


class Lightning(Framework):
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    name = "lightning"
    stepping_modules = _TRAINERS
    holds_the_model = runs_the_loop = True
    wrappers: ClassVar = {"_FabricModule": "_forward_module"}
    uncalled_modules = ("LightningModule",)
    bookkeeping = ("_current_fx_name",)
    callbacks = ("Callback",)
    reseeding_functions = ("reset_seed",)
    logging_a_metric = tuple(f"{package}.core.module:LightningModule.log" for package in _TRAINERS)
    telling_the_epoch = tuple(f"{package}.utilities.data:_set_sampler_epoch" for package in _FABRICS)
    hooks: ClassVar = {"evaluation": (*_SANITY_CHECKS, *_EVALUATION_ENDS)}
    offline_variables: ClassVar = {"LIGHTNING_DISABLE_VERSION_CHECK": "1"}

    def loop_at(self, frame: FrameType) -> Loop | None:
        if not (frame.f_globals.get("__name__") or "").endswith(".loops.training_epoch_loop"):
            return None
        loop = frame.f_locals.get("self")
        return None if loop is None else _Loop(loop, loop.trainer)

    def settings(self, frames: Sequence[FrameType], holders: Sequence[Any]) -> Mapping[str, Mapping[str, Any]]:
        for trainer in selves(frames, *(f"{package}.trainer.trainer" for package in _TRAINERS))[:1]:
            strategy = type(trainer.strategy).__name__
            return {
                "Trainer": {
                    **attributes(trainer, _SETTINGS),
                    **attributes(trainer._accelerator_connector, "use_distributed_sampler"),
                    "strategy": None if strategy in _PLAIN_STRATEGIES else strategy,
                    "sync_batchnorm": getattr(trainer._accelerator_connector, "_layer_sync", None) is not None,
                    "callbacks": {type(callback).__name__: True for callback in trainer.callbacks},
                }
            }
        return {}

    def reduces_for_itself(self, callers: Collection[tuple[str, str]]) -> bool:
        """It reduces its loaders' lengths, and the training's metrics just after a validation."""
        files = {file for file, _ in callers}
        logs_training = {"fit_loop.py", "result.py"} <= files and "evaluation_loop.py" not in files
        return logs_training or ("data.py", "has_len_all_ranks") in callers

    def stand_in(self, gpus: Gpus) -> None:
        for target in _CONNECTORS:
            intercept(target, Layer.STAND_IN, functools.partial(_connect, gpus))

    def compare_evaluations(self, evaluations: Evaluations) -> None:
        def sanity_check(call: Call, /, *args: Any, **kwargs: Any) -> Any:
            """It takes two batches of whatever size, only to see that nothing fails."""
            return evaluations.unheard(lambda: call(*args, **kwargs))

        def evaluated(call: Call, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
            """What callbacks and the progress bar get, whether or not there is a logger."""
            result = call(loop, *args, **kwargs)
            evaluations.collected(dict(loop.trainer._logger_connector._callback_metrics))
            return result

        for target in _SANITY_CHECKS:
            intercept(target, Layer.REPLAY, sanity_check)
        for target in _EVALUATION_ENDS:
            intercept(target, Layer.REPLAY, evaluated)


@dataclass
class _Loop:
    step_numbers: ClassVar[tuple[str, ...]] = ("global_step", "total_batch_idx")
    batch_number_places: ClassVar[Mapping[str, int]] = {
        "training_step": 2,
        "optimizer_step": 2,
        "on_train_batch_start": -1,
        "on_train_batch_end": -1,
    }

    _loop: Any
    _trainer: Any

    @property
    def accumulation(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    def steps(self, optimizer: Any) -> bool:
        return any(own.param_groups is optimizer.param_groups for own in self._trainer.optimizers[:1])

    def needs_every_step(self) -> bool:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization or len(trainer.fit_loop._combined_loader.flattened) > 1:
            return True
        if any(config.interval == "step" and config.frequency > 1 for config in trainer.lr_scheduler_configs):
            return True
        # A step that takes `dataloader_iter` fetches for itself.
        fetches = "DataLoaderIter" in type(trainer.fit_loop._data_fetcher).__name__
        return fetches or getattr(trainer, "_val_check_time_interval", None) is not None

    def extensions(self) -> list[Any]:
        return [self._trainer.lightning_module, *self._trainer.callbacks]

    def dataset(self) -> Any:
        return getattr(self._trainer.fit_loop._combined_loader.flattened[0], "dataset", None)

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


def _connect(gpus: Gpus, call: Call, connector: Any, /, *args: Any, **kwargs: Any) -> None:
    bound = inspect.signature(call).bind(connector, *args, **kwargs)
    strategy = bound.arguments.get("strategy")
    accelerator = getattr(strategy, "_accelerator", None) or bound.arguments.get("accelerator", "auto")
    wanted = accelerator in ("gpu", "cuda") or type(accelerator).__name__ == "CUDAAccelerator"
    if not (wanted or (accelerator == "auto" and gpus.is_on())) or not gpus.ask(f"accelerator={accelerator!r}"):
        call(connector, *args, **kwargs)
        return
    if getattr(strategy, "_accelerator", None):
        vars(strategy)["_accelerator"] = None
    indices = _indices(bound.arguments.get("devices", "auto"), gpus.count())
    bound.arguments.update(accelerator="cpu", devices=len(indices))
    call(*bound.args, **bound.kwargs)
    if hasattr(connector.strategy, "_root_device"):
        connector.strategy._root_device = gpus.device(indices[0])
    else:
        connector.strategy.parallel_devices = list(map(gpus.device, indices))


def _indices(choice: Any, count: int) -> list[int]:
    if isinstance(choice, str) and "," in choice:
        return [int(index) for index in choice.split(",") if index.strip()]
    if not isinstance(choice, str | int):
        return list(choice)
    if str(choice).strip() in ("auto", "-1"):
        # Under a launcher, Lightning insists on as many devices as there are processes.
        choice = os.environ.get("LOCAL_WORLD_SIZE", count)
    return list(range(int(choice)))
