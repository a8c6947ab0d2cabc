"""Records each model's weights as training begins, and whether they were loaded."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.models import Model
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema
from samerun._tensors import fingerprints
from samerun._tensors.access import has_memory, is_readable, is_sharded, local, shard_of, strided

_MOST_VALUES = 1 << 16

# By module, since moving a model may replace its tensors.
_loaded = WeakIdKeyDictionary()
_loads = WeakIdKeyDictionary()


class _Described:
    def __init__(self) -> None:
        # Model key -> whether it was being trained when it was described.
        self.models: dict[str, bool] = {}
        self.digests: dict[str, int] = {}


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def describe(model: Model, training: bool) -> None:
    """Again at its first training call, because weights may be loaded after a first evaluation."""
    record = recorder()
    described = record.state(_Described).models
    if described.get(model.key, -1) >= training:
        return
    if is_checking():
        models.keep_alive()
    for key in model.absorbed:
        described.pop(key, None)
    described[model.key] = training
    weights, samples = [], []
    names: dict[int, str] = {}
    for name, tensor, module, is_parameter in model.tensors():
        if not is_readable(tensor):
            continue
        own_name = name.rpartition(".")[2]
        weight = schema.Weight(
            name, list(tensor.shape), 0, None, None, str(xla.stored_type(tensor)).removeprefix("torch.")
        )
        weight.site = record.site(models.built_at(module, own_name))
        weight.buffer, weight.frozen = not is_parameter, is_parameter and not tensor.requires_grad
        weight.sharded, weight.loaded = is_sharded(tensor), own_name in _loaded.get(module, ())
        weight.shard, weight.tied_to = shard_of(tensor), names.get(id(tensor))
        names.setdefault(id(tensor), name)
        weights.append(weight)
        samples.append(strided(local(tensor), _MOST_VALUES))
    device = samples[0].device.type if samples else "cpu"
    event = schema.Model(model.key, model.name, device, record.site(models.built_at(model.root)), weights)
    stack, event.unexpected_keys = next((_loads[m] for _, m in model.modules() if m in _loads), ((), 0))
    event.load_site, event.absorbed = record.site(stack), model.absorbed

    def finish(tensors: list[Tensor]) -> None:
        for weight, values in zip(weights, tensors, strict=True):
            weight.digest = fingerprints.of_tensor(values)
            record.state(_Described).digests[f"{model.key}/{weight.name}"] = weight.digest
            # A rank's part of a flattened tensor may be a few values, which say nothing of the rest.
            is_telling = not weight.sharded or len(values) >= min(math.prod(weight.shape), _MOST_VALUES) // 16
            if values.is_floating_point() and len(values) > 1 and is_telling:
                deviation, mean = torch.std_mean(values.float())
                weight.mean, weight.deviation = finite(mean.item()), finite(deviation.item())
        record.add(event)

    record.when_read(samples, finish)


def note_if_unmoved() -> None:
    """Of a run that ends without a step. Its script may have updated the weights by hand, or not at all."""
    first = recorder().state(_Described).digests
    known = [(f"{model.key}/{held.name}", held) for model in models.known_models() for held in model.tensors()]
    now = {name: held.tensor for name, held in known if name in first and held.is_parameter}
    is_seen = now or not position().backwards
    if is_seen and all(first[name] == fingerprints.of_tensor(t, _MOST_VALUES) for name, t in now.items()):
        recorder().note("unmoved", "The weights never change.")


@guarded
def _note_load(module: nn.Module, outcome: Any, stack: Stack) -> None:
    missing = set(getattr(outcome, "missing_keys", ()))
    for prefix, part in module.named_modules():
        _loads[part] = stack, len(getattr(outcome, "unexpected_keys", ()))
        names = {name for name in part._parameters if (f"{prefix}.{name}" if prefix else name) not in missing}
        _loaded[part] = _loaded.get(part, set()) | names


def _load_state(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outcome = call(module, *args, **kwargs)
    _note_load(module, outcome, user_stack())
    return outcome


@guarded
def _forget_holders(sent: Any) -> None:
    """A call that came before the weights were sent, such as one that makes lazy layers, is not how training starts."""
    tensors = sent.parameters() if isinstance(sent, nn.Module) else [sent]
    places = {id(tensor.untyped_storage()) for tensor in tensors if has_memory(tensor)}
    for model in models.known_models():
        if any(has_memory(held.tensor) and id(held.tensor.untyped_storage()) in places for held in model.tensors()):
            recorder().state(_Described).models.pop(model.key, None)


def _wrap(call: Call, ddp: Any, /, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    call(ddp, module, *args, **kwargs)
    if not position().backwards:
        _forget_holders(module)


def _broadcast(call: Call, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not position().backwards and not thread.module_depth and recorder().state(_Described).models:
        _forget_holders(tensor)
    return call(tensor, *args, **kwargs)


@guarded
def _forward(forward: steps.Forward) -> None:
    describe(forward.model, forward.with_gradients)


def _watch_calls() -> None:
    """A copy of the weights that differs between ranks does no harm if it is overwritten before it is called."""
    called: ByIdentity[bool] = ByIdentity()

    def note(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not position().steps:
            called[module] = True
        return call(module, *args, **kwargs)

    @guarded
    def write(optimizer: Any) -> None:
        if position().steps:
            return
        held = set(map(id, steps.trained_by(optimizer)))
        tensors = [(model.key, one) for model in models.known_models() for one in model.tensors()]
        used = (f"{key}/{one.name}" for key, one in tensors if id(one.tensor) not in held and one.module in called)
        recorder().add(schema.Called(list(used)))

    intercept("torch.nn:Module._call_impl", Layer.RECORDER, note)
    steps.gradients_ready.connect(write)


def install() -> None:
    if is_checking():
        _watch_calls()
    intercept("torch.nn:Module.load_state_dict", Layer.RECORDER, _load_state)
    intercept("torch.nn.parallel.distributed:DistributedDataParallel.__init__", Layer.RECORDER, _wrap)
    intercept("torch.distributed.distributed_c10d:broadcast", Layer.RECORDER, _broadcast)
    steps.forward_begins.connect(_forward)
