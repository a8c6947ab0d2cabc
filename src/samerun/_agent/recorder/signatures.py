"""Under `check`, follows each step's signature: how the step is set up, apart from its data and its rate."""

import collections
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.loop import batches, loaders, models, scattering, steps
from samerun._agent.loop.batches import Batch
from samerun._agent.loop.identity import ByIdentity, serial
from samerun._agent.loop.models import Model
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import changes, graphs, signed_parts
from samerun._agent.recorder.changes import Signature
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._agent.user_code import Stack
from samerun._tensors.access import is_lazy, tensors_in

_SKIMMED_PERIOD = 16
_ATTENDED_TURNS = 3
# An optimizer that begins within so many steps merely takes its turn.
_RECENT_STEPS = 16
_MOST_LOADERS = 8


@dataclass
class _Followed:
    models: list[Model]
    known: Signature = field(default_factory=dict)
    state: list[Hashable] | None = None


class _Signing:
    def __init__(self) -> None:
        # Whether this step is signed, and whether it is too late to decide so.
        self.is_due, self.has_begun = True, False
        self.is_skimming = False
        self.skimmed_steps = self.attended_steps = 0
        self.recent: collections.deque[int] = collections.deque(maxlen=_RECENT_STEPS)
        self.optimizers = 1
        self.followed: ByIdentity[_Followed] = ByIdentity()
        self.built_late: ByIdentity[bool] = ByIdentity()
        self.trained: ByIdentity[bool] = ByIdentity()
        self.trained_kinds: set[type] = set()
        # By where they were built.
        self.loaders: dict[Stack, weakref.ref[Any]] = {}
        # The rest is of this step alone.
        self.news: list[str] = []
        self.models: dict[str, Model] = {}
        self.calls: Signature = {}
        self.losses: Signature = {}
        self.clips: set[tuple[str, float | None]] = set()


def attend() -> None:
    """Sign the next few steps even while skimming: scripts change things between passes and around evaluations."""
    signing = recorder().state(_Signing)
    signing.attended_steps = _ATTENDED_TURNS * signing.optimizers
    signing.is_due |= not signing.has_begun


def _call_module(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or thread.module_depth or thread.fetch is not None:
        return call(module, *args, **kwargs)
    signing = recorder().state(_Signing)
    if not signing.is_due:
        signing.has_begun |= torch.is_grad_enabled()
        # With several optimizers, a signed step may use an output of the step before it.
        if signing.optimizers == 1:
            return call(module, *args, **kwargs)
    is_model = _note_call(signing, scattering.original_of(module), args, kwargs)
    output = call(module, *args, **kwargs)
    if is_model:
        graphs.mark_outputs(output)
    return output


@guarded
def _note_call(signing: _Signing, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """True for a model's call with gradients."""
    kind: Any = type(module)
    if models.is_transparent(kind) or models.is_metric(kind) or steps.in_backward():
        return False
    model, calls = models.model_of(module), signing.calls
    if not torch.is_grad_enabled():
        # A teacher. Any other call without gradients may be an evaluation's.
        if signing.is_due and model is not None and module not in signing.trained:
            signing.models[model.key] = model
            calls["modes", (model.key, kind)] = signed_parts.modes(module)
        return False
    if not signing.is_due:
        return model is not None
    calls.setdefault(("modes", kind), set()).add(signed_parts.modes(module))
    if model is None:
        values = calls.setdefault((f"attribute {kind.__name__}", None), {})
        for name, value in signed_parts.of_module(module).items():
            values.setdefault(name, set()).add(value)
        return False
    if module not in signing.trained:
        signing.trained[module] = True
        if kind not in signing.trained_kinds and position().steps >= _RECENT_STEPS:
            signing.news.append("modes")
        signing.trained_kinds.add(kind)
    signing.models[model.key] = model
    calls.setdefault(("arguments", kind), set()).update(signed_parts.among({**dict(enumerate(args)), **kwargs}).items())
    shapes = (tensor.shape[1:] for _, tensor in tensors_in((args, kwargs)) if not tensor.is_nested)
    calls.setdefault(("inputs", kind), set()).update(shapes)
    return True


@guarded
def _forget_calls(batch: Batch) -> None:
    """An evaluation may have run with gradients."""
    calls = recorder().state(_Signing).calls
    for key in [key for key in calls if not isinstance(key[1], tuple)]:
        del calls[key]


def _backward(call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling() and (signing := recorder().state(_Signing)).is_due:
        _note_loss(signing, tensors)
    return call(tensors, *args, **kwargs)


@guarded
def _note_loss(signing: _Signing, tensors: Any) -> None:
    if steps.in_backward() or thread.module_depth:
        return
    outside, inside = graphs.terms(tensors)
    signing.losses.setdefault(("loss", "outside the model"), set()).update(outside)
    if not signing.is_skimming:
        signing.losses.setdefault(("loss", "inside the model"), set()).update(inside)


def _clipping(by: str, limit_name: str) -> Handler:
    def note(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (signing := recorder().state(_Signing)).is_due:
            _note_clip(signing, by, args[1] if len(args) > 1 else kwargs.get(limit_name))
        return call(*args, **kwargs)

    return note


@guarded
def _note_clip(signing: _Signing, by: str, limit: Any) -> None:
    is_unread = limit is None or (isinstance(limit, Tensor) and is_lazy(limit))
    signing.clips.add((by, None if is_unread else float(limit)))


@guarded
def _note_loader(batch: Batch) -> None:
    if (source := batch.source) is None:
        return
    signing = recorder().state(_Signing)
    if source.built_at not in signing.loaders:
        if len(signing.loaders) >= _MOST_LOADERS:
            del signing.loaders[next(iter(signing.loaders))]
        signing.news += ["dataset"] * (position().steps > 0)
    signing.loaders[source.built_at] = weakref.ref(source.loader)


def _sign(signing: _Signing, optimizer: Optimizer) -> None:
    own = steps.parameters_of(optimizer)
    if (followed := signing.followed.get(optimizer)) is None:
        followed = signing.followed[optimizer] = _Followed(models.models_holding(own))
        if optimizer in signing.built_late or position().steps >= _RECENT_STEPS:
            signing.news.append("optimizer")
    signature = {**signing.calls, **signing.losses, **signed_parts.of_optimizer(optimizer)}
    signature["clip", None] = signing.clips
    held = set(map(id, own))
    for model in {**signing.models, **{model.key: model for model in followed.models}}.values():
        signature.update(signed_parts.of_model(model, held))
    for built_at, reference in list(signing.loaders.items()):
        if (loader := reference()) is not None:
            signature["dataset", built_at] = signed_parts.within(loader.dataset, loader.collate_fn)
    changed = [*signing.news, *changes.between(followed.known, signature)]
    if followed.state is not None and followed.state != signed_parts.state_of(optimizer):
        changed.append("optimizer.state")
    if changed:
        changes.write(changed)
    followed.known.update(signature)
    signing.news, signing.models, signing.calls, signing.losses, signing.clips = [], {}, {}, {}, set()


def _count(signing: _Signing, optimizer: Optimizer) -> None:
    signing.recent.append(serial(optimizer))
    signing.optimizers, signing.has_begun = len(set(signing.recent)), False


@guarded
def _real_step(optimizer: Optimizer) -> None:
    signing = recorder().state(_Signing)
    if signing.is_due:
        _sign(signing, optimizer)
    _count(signing, optimizer)
    signing.is_due, signing.is_skimming = True, False


@guarded
def _note_state(optimizer: Optimizer) -> None:
    if (followed := recorder().state(_Signing).followed.get(optimizer)) is not None:
        followed.state = signed_parts.state_of(optimizer)


def skimming_begins() -> None:
    """From here on, what lies inside a model is out of sight."""
    recorder().state(_Signing).is_skimming = True


@guarded
def skimmed_step(optimizer: Optimizer) -> None:
    """For a step that the script takes itself, and not one that is leapt over."""
    signing = recorder().state(_Signing)
    if signing.is_due:
        _sign(signing, optimizer)
        _note_state(optimizer)
    _count(signing, optimizer)
    signing.skimmed_steps += 1
    signing.attended_steps -= 1
    signing.is_due = signing.attended_steps > 0 or signing.skimmed_steps % _SKIMMED_PERIOD < signing.optimizers


def _note_optimizer(optimizer: Optimizer) -> None:
    if position().steps:
        recorder().state(_Signing).built_late[optimizer] = True


def install() -> None:
    if not is_checking():
        return
    # In skimming's layer and ahead of its handlers, to see the calls that it leaves out.
    intercept("torch.nn:Module._call_impl", Layer.SKIM, _call_module)
    intercept("torch.autograd:backward", Layer.SKIM, _backward)
    for target in (*manifest.CLIPPING_BY_NORM, "torch.nn.utils.clip_grad:_clip_grads_with_norm_"):
        intercept(target, Layer.SKIM, _clipping("norm", "max_norm"))
    intercept("torch.nn.utils.clip_grad:clip_grad_value_", Layer.SKIM, _clipping("value", "clip_value"))
    loaders.pass_begun.connect(lambda _: attend())
    batches.trained.connect(_note_loader)
    batches.evaluated.connect(_forget_calls)
    steps.optimizer_built.connect(_note_optimizer)
    steps.gradients_ready.connect(_real_step)
    steps.stepped.connect(_note_state)
