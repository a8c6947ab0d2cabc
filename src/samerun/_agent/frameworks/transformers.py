"""Hugging Face's transformers, and its Trainer."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

from samerun._agent.frameworks import xla
from samerun._agent.frameworks.base import Evaluations, Framework, Gpus, Loop, selves
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._core.replay import PADDED_LOSS

_ARGUMENTS = "transformers.training_args"
_PREDICTION_STEP = "transformers.trainer:Trainer.prediction_step"
_USE_KERNELS = "transformers.modeling_utils:PreTrainedModel.set_use_kernels"
_GPU_FLAGS = ("bf16", "bf16_full_eval", "fp16", "fp16_full_eval", "tf32")
# Only the resolved form of `deepspeed` is of use, and that is DeepSpeed's to give.
_UNSHOWN = ("use_cpu", "no_cuda", "ddp_backend", "deepspeed")


class Transformers(Framework):
    packages = ("transformers",)
    name = "trainer"
    stepping_modules = ("transformers.trainer",)
    holds_the_model = runs_the_loop = True
    modeless_bases = ("PreTrainedModel",)
    callbacks = ("TrainerCallback",)
    data_holders = ("transformers:PreTrainedTokenizerBase",)
    samplers_without_repeats = ("LengthGroupedSampler",)
    configuring = (f"{_ARGUMENTS}:TrainingArguments.__post_init__",)
    reporting = ("transformers.trainer:Trainer.log",)
    hooks: ClassVar = {"evaluation": (_PREDICTION_STEP,)}
    arrivals: ClassVar = {_USE_KERNELS: (5, 0)}
    # Otherwise `from_pretrained` asks the Hub to convert a model that has only .bin weights.
    offline_variables: ClassVar = {"DISABLE_SAFETENSORS_CONVERSION": "true"}

    def loop_at(self, frame: FrameType) -> Loop | None:
        if frame.f_globals.get("__name__") != "transformers.trainer":
            return None
        trainer = frame.f_locals.get("self")
        return _Loop(trainer) if hasattr(trainer, "callback_handler") else None

    def settings(self, frames: Sequence[FrameType], holders: Sequence[Any]) -> Mapping[str, Mapping[str, Any]]:
        for trainer in selves(frames, "transformers.trainer")[:1]:
            names = (field.name for field in dataclasses.fields(trainer.args) if field.name not in _UNSHOWN)
            return {"TrainingArguments": {name: vars(trainer.args).get(name) for name in names}}
        return {}

    def stand_in(self, gpus: Gpus) -> None:
        intercept(f"{_ARGUMENTS}:TrainingArguments.__post_init__", Layer.STAND_IN, functools.partial(_read_flags, gpus))
        if gpus.is_on():
            for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
                intercept(f"{_ARGUMENTS}:{name}", Layer.STAND_IN, functools.partial(_accept_flag, gpus))
            intercept(_USE_KERNELS, Layer.STAND_IN, _keep_plain_layers)

    def keep_offline(self) -> None:
        handlers: dict[str, Call] = {
            f"{_ARGUMENTS}:TrainingArguments.__post_init__": _quieten,
            "transformers.integrations.integration_utils:get_reporting_integration_callbacks": lambda *_, **__: [],
            # These read from the repository that they have just created.
            "transformers.trainer:Trainer.push_to_hub": lambda *_, **__: None,
            "transformers.utils.hub:create_and_tag_model_card": _blank_card,
        }
        for target, handler in handlers.items():
            intercept(target, Layer.SANDBOX, handler)

    def compare_evaluations(self, evaluations: Evaluations) -> None:
        intercept(_PREDICTION_STEP, Layer.REPLAY, functools.partial(_unpadded_loss, evaluations))


@dataclass
class _Loop:
    step_numbers: ClassVar[tuple[str, ...]] = ("global_step", "num_input_tokens_seen", "total_flos", "state.epoch")
    batch_number_places: ClassVar[Mapping[str, int]] = {}

    _trainer: Any

    @property
    def accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def steps(self, optimizer: Any) -> bool:
        return getattr(self._trainer.optimizer, "param_groups", None) is optimizer.param_groups

    def needs_every_step(self) -> bool:
        # `state.epoch` comes from a local count, which cannot be set forward.
        return bool(self._trainer.args.eval_strategy == "epoch" and self._trainer.args.eval_delay)

    def extensions(self) -> list[Any]:
        return [self._trainer, *self._trainer.callback_handler.callbacks]

    def dataset(self) -> Any:
        return self._trainer.train_dataset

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


def _read_flags(gpus: Gpus, call: Call, arguments: Any) -> Any:
    flag = next((flag for flag in _GPU_FLAGS if getattr(arguments, flag, None)), None)
    if flag and not getattr(arguments, "use_cpu", False) and not xla.is_imported():
        gpus.ask(f"TrainingArguments({flag}=True)")
    return call(arguments)


def _accept_flag(gpus: Gpus, call: Call) -> bool:
    return gpus.calling_module() == _ARGUMENTS or bool(call())


def _keep_plain_layers(call: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model loaded onto a GPU would otherwise download CUDA kernels for its layers."""
    return call(model, False)


def _quieten(call: Call, arguments: Any) -> None:
    call(arguments)
    arguments.report_to, arguments.push_to_hub = [], False


def _blank_card(call: Call, *args: Any, **kwargs: Any) -> Any:
    from huggingface_hub import ModelCard

    return ModelCard("---\n{}\n---\n")


def _unpadded_loss(
    evaluations: Evaluations, call: Call, trainer: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Trainer cuts the rows that pad a last batch from its predictions, but they are in that batch's mean loss."""
    loss, *rest = call(trainer, model, inputs, *args, **kwargs)
    accelerator, size = trainer.accelerator, trainer.args.eval_batch_size
    evaluations.in_batches(size, accelerator.num_processes)
    real = accelerator.gradient_state.remainder if accelerator.gradient_state.end_of_dataloader else 0
    if loss is not None and accelerator.num_processes > 1 and real > 0 and real % size:
        # Every rank calls, since they may count their tokens together.
        own = max(real - accelerator.process_index * size, 1)
        rows = evaluations.first_rows(inputs, size, own)
        loss = call(trainer, model, rows, *args, **kwargs)[0]
        evaluations.neutralised(PADDED_LOSS)
    return (loss, *rest)
