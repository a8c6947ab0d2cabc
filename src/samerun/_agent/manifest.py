"""The manifest of hooks: what the proof of each part rests on, and which hooks this process's libraries lack.

A release that renames a function takes its hook away without an error. So a target that is missing makes its part
unverified. Any other hook is listed by its layer, and the report says that it is missing.
"""

import fnmatch
import re
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder

from samerun._agent import frameworks
from samerun._agent.hooks import intercept
from samerun._agent.hooks.intercept import Layer
from samerun._agent.user_code import is_installed, is_users_file
from samerun._core.findings import Part
from samerun._tensors import random_operators

_LOADING = "torch.utils.data.dataloader"
_C10D = "torch.distributed.distributed_c10d"
_CHECKPOINT = "torch.distributed.checkpoint"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"

COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("all_gather_object", "gather", "gather_object", "reduce_scatter", "reduce_scatter_tensor"),
    *("reduce_scatter_single", "all_to_all", "all_to_all_single", "broadcast", "broadcast_object_list", "scatter"),
    *("scatter_object_list", "barrier", "monitored_barrier", "send", "recv"),
)
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"
STAGE_FORWARD = "torch.distributed.pipelining.stage:_PipelineStageBase.forward_one_chunk"
STAGE_REHEARSAL = "torch.distributed.pipelining.stage:PipelineStage._forward_metadata_inference"
ZERO = (
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3",
)
CLIPPING_BY_NORM = (
    "torch.nn.utils.clip_grad:clip_grad_norm_",
    f"{FSDP1}.clip_grad_norm_",
    *frameworks.every(lambda one: one.clipping_by_norm),
)
TAKING = ("queue:Queue.get", "concurrent.futures._base:Future.result", *frameworks.every(lambda one: one.taking))
ENDING_A_WORKER = ("multiprocessing.process:BaseProcess.run", *frameworks.every(lambda one: one.ending_a_worker))
REPORTING = (
    "torch.utils.tensorboard.writer:SummaryWriter.add_scalar",
    "torch.utils.tensorboard.writer:SummaryWriter.add_scalars",
    "tensorboardX.writer:SummaryWriter.add_scalar",
    "wandb.sdk.wandb_run:Run.log",
    "mlflow.tracking.fluent:log_metric",
    "mlflow.tracking.fluent:log_metrics",
    "tqdm.std:tqdm.set_postfix",
    "tqdm.std:tqdm.set_description",
    *frameworks.every(lambda one: one.reporting),
)


def _in(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}{'.' if ':' in owner else ':'}{name}" for name in names)


MAKING_TENSORS = (
    *_in("torch", "arange", "as_tensor", "eye", "from_numpy", "linspace", "tensor"),
    *_in("torch", "empty", "full", "ones", "rand", "randn", "zeros"),
    *_in("torch", "empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
    *_in("torch:Tensor", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "softmax"),
    "torch:softmax",
)

_NEEDED: Mapping[Part, tuple[str, ...]] = {
    "data": (
        f"{_LOADING}:DataLoader.__init__",
        *_in(f"{_LOADING}:_BaseDataLoaderIter", "__init__", "_reset", "__next__", "_next_index"),
        *_in("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", "_IterableDatasetFetcher.fetch"),
        "torch.utils.data:DistributedSampler.__init__",
        "torch:from_numpy",
        *TAKING,
        *frameworks.every(lambda one: (*one.reading_ahead, *one.rebatching, *one.configuring)),
    ),
    "parameters": (
        *_in("torch.nn:Module", "__init__", "__setstate__", "register_parameter", "load_state_dict"),
        *_in("torch.nn.parameter:Parameter", "__setattr__", "requires_grad_"),
        "torch.nn:Module._apply",
        "torch.nn.modules.lazy:LazyModuleMixin._infer_parameters",
        "numpy:load",
        "safetensors:safe_open",
        f"{_DDP}.__init__",
    ),
    "state": (
        *_in("torch.serialization", "save", "load"),
        *_in("safetensors.torch", "save_file", "load_file"),
        *_in(f"{_CHECKPOINT}.state_dict_saver", "save", "async_save"),
        f"{_CHECKPOINT}.state_dict_loader:load",
        f"{_DDP}._sync_module_buffers",
    ),
    "noise": (
        *random_operators.WRAPPED,
        *_in("random", *random_operators.PYTHON, "seed", "getstate", "setstate"),
        *_in("random:Random", *random_operators.PYTHON, "seed"),
        *_in("numpy.random", *random_operators.NUMPY_FUNCTIONS, "default_rng", "seed", "get_state", "set_state"),
        "torch:manual_seed",
        "torch._C:ScriptFunction.__call__",
        "torch.jit._recursive:create_script_module",
        "torch.nn.functional:rrelu",
        *_in("torch.random", "manual_seed", "get_rng_state", "set_rng_state"),
        *_in("torch.cuda.random", "manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"),
    ),
    "step": (
        "torch.nn:Module._call_impl",
        "torch.autograd:backward",
        *_in("torch.optim:Optimizer", "profile_hook_step", "zero_grad"),
        "torch.nn:Module.zero_grad",
        "torch.amp.autocast_mode:autocast.__init__",
        *_in("torch.amp.grad_scaler:GradScaler", "scale", "step"),
        "threading:Thread.start",
        "torch:compile",
        *_in("torch.nn.parallel._functions", "Scatter.apply", "Gather.apply"),
        "torch.nn.parallel.parallel_apply:parallel_apply",
        "torch.nn:Module._replicate_for_data_parallel",
        *_in("torch:Tensor", "to", "half", "bfloat16", "float", "type"),
        *MAKING_TENSORS,
        "torch:set_default_dtype",
        "torch.nn.parameter:Parameter.__new__",
        "torch.nn:Module.register_buffer",
        *_in(_C10D, *COLLECTIVES, "init_process_group", "destroy_process_group"),
        "torch.distributed.fsdp._fully_shard._fully_shard:fully_shard",
        "torch.distributed.fsdp._flat_param:FlatParamHandle.shard",
        f"{FSDP1}.__init__",
        *(f"{owner}.{name}" for owner in ZERO for name in ("__init__", "step")),
        "deepspeed.runtime.config:DeepSpeedConfig._initialize_params",
        "torch.distributed.tensor.parallel.api:parallelize_module",
        "torch.distributed.tensor._api:_FromTorchTensor.forward",
        "torch.distributed._tensor.api:_FromTorchTensor.forward",
        "torch.distributed.pipelining.stage:_PipelineStageBase.__init__",
        *(STAGE_FORWARD, STAGE_REHEARSAL),
        "torch.distributed.algorithms.join:Join.__init__",
    ),
    "optimizer": (
        "torch.optim:Optimizer.__init__",
        f"{_CHECKPOINT}.state_dict:_init_optim_state",
        *CLIPPING_BY_NORM,
        *_in("torch.nn.utils.clip_grad", "_clip_grads_with_norm_", "clip_grad_value_"),
    ),
    "schedule": (
        *_in("torch.optim.lr_scheduler", "LRScheduler.__init__", "SequentialLR.__init__"),
        *_in("torch.optim.lr_scheduler:ReduceLROnPlateau", "__init__", "step"),
        "torch.nn:Module.train",
    ),
    "length": (*ENDING_A_WORKER, "torch.multiprocessing.spawn:_wrap", "sys:exit"),
    "evaluation": ("builtins:open", *REPORTING, *frameworks.every(lambda one: one.logging_a_metric)),
}
NEEDED: Mapping[str, Part] = {
    target: part
    for table in (_NEEDED, *(framework.hooks for framework in frameworks.ALL))
    for part, targets in table.items()
    for target in targets
}
_BY_LAYER = {
    Layer.SKIM: "skimming",
    Layer.RECORDER: "recording",
    Layer.REPLAY: "replay",
    Layer.REMEDY: "remedies",
    Layer.PRECISION: "emulated precision",
    Layer.STAND_IN: "stand-in for GPUs",
    Layer.MODEL_SIZE: "sizing of models",
    Layer.SANDBOX: "sandbox",
    Layer.DESCRIPTION: "description of the setup",
}

# Patterns of targets that a package need not have: before the first version that they were seen in, and from the
# version on that dropped them.
_ARRIVALS: Mapping[str, tuple[int, ...]] = {
    "torch.distributed.tensor._api:*": (2, 9),
    "torch.distributed.fsdp._fully_shard.*": (2, 9),
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_": (2, 9),
    "torch.accelerator:*": (2, 9),
    "torch.cuda:device_memory_used": (2, 9),
    "torch.cuda:is_tf32_supported": (2, 9),
    f"{_C10D}:all_gather_single": (2, 13),
    f"{_C10D}:reduce_scatter_single": (2, 13),
    **{pattern: version for framework in frameworks.ALL for pattern, version in framework.arrivals.items()},
}
_DEPARTURES: Mapping[str, tuple[int, ...]] = {"torch.distributed._tensor.api:*": (2, 5)}


def attached() -> list[str]:
    return sorted(target for target, request in intercept.requests.items() if request.is_attached)


def missing() -> dict[str, str]:
    """Of the packages that were imported: each target that is not there, with its part or its layer."""
    wanted = {**{target: _BY_LAYER[request.layer] for target, request in intercept.requests.items()}, **NEEDED}
    return {target: purpose for target, purpose in wanted.items() if _is_lacking(target) and _is_due(target)}


def _is_lacking(target: str) -> bool:
    name, _, path = target.partition(":")
    if target in intercept.requests and intercept.requests[target].is_attached:
        return False
    if (module := sys.modules.get(name)) is not None:
        is_owed = not is_users_file(getattr(module, "__file__", None) or "<built-in>", name)
        return is_owed and (target in intercept.requests or intercept.resolve(module, path) is None)
    package = sys.modules.get(name.partition(".")[0])
    # The script's own `datasets` folder owes samerun nothing.
    return package is not None and is_installed(getattr(package, "__file__", None) or "") and not _exists(name)


def _exists(module: str) -> bool:
    """Without importing it."""
    parent = module.rpartition(".")[0]
    while parent not in sys.modules:
        parent = parent.rpartition(".")[0]
    folders = list(getattr(sys.modules[parent], "__path__", ()))
    for name in module.removeprefix(f"{parent}.").split("."):
        if (spec := PathFinder.find_spec(name, folders)) is None:
            return False
        folders = [f"{folder}/{name}" for folder in folders] if spec.submodule_search_locations is not None else []
    return True


def _is_due(target: str) -> bool:
    since, until = (
        next((version for pattern, version in table.items() if fnmatch.fnmatchcase(target, pattern)), None)
        for table in (_ARRIVALS, _DEPARTURES)
    )
    if since is None and until is None:
        return True
    version = _version(re.split("[.:]", target)[0])
    return (since is None or version >= since) and (until is None or version < until)


def _version(package: str) -> tuple[int, ...]:
    text = str(getattr(sys.modules.get(package), "__version__", ""))
    return tuple(map(int, re.findall(r"\d+", text)[:2]))
