"""transformers: a configuration shrinks as it is made, so that a head which the script sizes by it still fits."""

import contextlib
import copy
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.model_size import building, memory, sizes, weights

# On a shrunk configuration, and so in its copies and files: each changed setting's old and new value.
_MARK = "samerun_shrunk"
_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# A configuration has attributes of these names, but it is the loader that reads them.
_LOADERS = ("attn_implementation", "dtype", "experts_implementation", "quantization_config", "torch_dtype")
# With any of these, a process may never hold all the weights.
_SPREADING = ("device_map", "device_mesh", "distributed_config", "gguf_file", "quantization_config", "tp_plan")

_configuring = building.Nesting()
_building = building.Nesting()


def _is_config(value: Any) -> bool:
    return isinstance(value, _config_class())


def _config_class() -> Any:
    module = sys.modules["transformers.configuration_utils"]
    return getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig


def _parts(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for name, value in list(vars(config).items()):
        if _is_config(value):
            yield from _parts(value, f"{prefix}{name}.")


def _shrink(config: Any) -> dict[str, list[Any]]:
    """In place. Gives all that has been changed in it so far."""
    if not (how := building.job.shrink):
        return {}
    for _, part in _parts(config):
        values = vars(part)
        if new := sizes.smaller(values, how, _MARK in values):
            values[_MARK] = values.get(_MARK, {}) | {name: [values[name], value] for name, value in new.items()}
            values.update(new)
    return {prefix + name: pair for prefix, part in _parts(config) for name, pair in vars(part).get(_MARK, {}).items()}


def _configure(call: Call, config: Any, /, *args: Any, **kwargs: Any) -> None:
    is_outermost = not _configuring.is_inside
    with _configuring.entered():
        call(config, *args, **kwargs)
    if is_outermost:
        _shrink(config)


def _rough_count(config: Any) -> float:
    def size(part: Any, *names: str) -> int:
        return max((value for name in names if type(value := vars(part).get(name)) is int), default=1)

    total = 0
    for _, part in _parts(config):
        width = size(part, "hidden_size", "d_model", "n_embd", "dim", "embed_dim")
        layers = size(part, "num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "depth")
        experts = size(part, "num_experts", "num_local_experts", "n_routed_experts")
        total += width * (12 * width * layers * experts + size(part, "vocab_size"))
    return total


def _constructor(kind: type) -> Handler:
    def construct(call: Call, model: Any, /, *args: Any, **kwargs: Any) -> None:
        config = args[0] if args else kwargs.get("config")
        if _building.is_inside or not _is_config(config):
            call(model, *args, **kwargs)
            return
        changed = _shrink(config)
        with _building.entered():
            if memory.is_watched() and memory.could_matter(_rough_count(config)):
                memory.require_room(type(model).__name__, building.on_copies(kind, *args, **kwargs))
            call(model, *args, **kwargs)
        memory.hold(model)
        building.note(type(model).__name__, model, changed)

    return construct


def _from_pretrained(call: Call, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    if not isinstance(name, str | os.PathLike) or not (building.job.shrink or memory.is_watched()):
        return call(kind, *args, **kwargs)
    if kwargs.get("config") is None and weights.is_folder(name) and not _file(name, kwargs).exists():
        return call(kind, *args, **kwargs)
    try:
        config, rest = _configuration(kind, name, kwargs)
    except Exception:
        if building.job.shrink and not weights.is_folder(name):
            raise
        # The library says best what is wrong with it.
        return call(kind, *args, **kwargs)
    changed = {} if _was_saved_shrunk(name, kwargs) else _shrink(config)
    if changed and (getattr(config, "quantization_config", None) or kwargs.get("gguf_file")):
        building.refuse(f"{name} cannot be shrunk, since its weights are stored quantized. Name its original instead.")
    own = {key: value for key, value in rest.items() if key in inspect.signature(kind.__init__).parameters}
    build = functools.partial(_plain, kind, config, *args[1:], **own)
    source = weights.source_of(name, kwargs.get("subfolder"), kwargs.get("revision"), kwargs.get("variant"))
    # A model of the script's own may load others as it is built, and each of those counts by itself.
    with _building.entered():
        if building.is_a_librarys(kind) and memory.could_matter(_rough_count(config)) and _is_whole(config, kwargs):
            asked = memory.floating(kwargs.get("dtype")) or memory.floating(kwargs.get("torch_dtype"))
            # Where the type is only in the weights' files, it is at least this wide.
            dtype = asked or memory.floating(_stored_type(config)) or torch.float16
            memory.require_room(kind.__name__, building.on_copies(_plain, kind, config, *args[1:], **own), dtype)
        if changed:
            state = _made_up(build, name, source, kwargs)
            loaded = call(kind, None, *args[1:], **{**rest, "config": config, "state_dict": state})
        else:
            loaded = call(kind, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if changed:
        _name_after(model, name, kwargs)
    memory.hold(model)
    if changed or not _was_saved_shrunk(name, kwargs):
        building.note(kind.__name__, model, changed, source)
    return loaded


def _stored_type(config: Any) -> Any:
    return vars(config).get("dtype") or vars(config).get("torch_dtype")


def _is_whole(config: Any, kwargs: dict[str, Any]) -> bool:
    is_spread = any(kwargs.get(key) is not None for key in _SPREADING) or getattr(config, "quantization_config", None)
    library = sys.modules["transformers.modeling_utils"]
    is_left_empty = library.is_fsdp_enabled() and os.environ.get("LOCAL_RANK", "0") != "0"
    return memory.loads_into_memory() and not (is_spread or is_left_empty or library.is_deepspeed_zero3_enabled())


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in _HUB if key in kwargs}


def _configuration(kind: Any, name: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """As the library would make it, and the arguments that it leaves for the loader and the model."""
    rest = {key: value for key, value in kwargs.items() if key not in ("config", "pretrained_model_name_or_path")}
    if _is_config(given := kwargs.get("config")):
        return copy.deepcopy(given), rest
    config = kind.config_class.from_pretrained(given or name, **_hub_options(kwargs))
    settings = [key for key in rest if key not in _LOADERS and not key.startswith("_") and hasattr(config, key)]
    if settings:
        chosen = {key: copy.deepcopy(rest.pop(key)) for key in settings}
        config = kind.config_class.from_pretrained(given or name, **_hub_options(kwargs), **chosen)
    return config, rest


def _file(name: Any, kwargs: dict[str, Any]) -> Path:
    return Path(name, kwargs.get("subfolder") or "", "config.json")


def _was_saved_shrunk(name: Any, kwargs: dict[str, Any]) -> bool:
    """A checkpoint of this very run, whose weights are then loaded for real."""
    with contextlib.suppress(OSError):
        return f'"{_MARK}"'.encode() in _file(name, kwargs).read_bytes()
    return False


def _plain(kind: Any, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no kernel that may be missing here."""
    config = copy.deepcopy(config)
    for _, part in _parts(config):
        part._attn_implementation = "eager"
    return kind(config, *args, **kwargs)


def _made_up(build: Call, name: Any, source: str, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """What the checkpoint would hold. The library initialises the rest, such as a new head, as it always does."""
    with weights.sketching("cpu"):
        model = build()
        heads = _stored_heads(model, name, kwargs)
    prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""
    weights.make_up(((key.removeprefix(prefix), tensor) for key, tensor in model.named_parameters()), source)
    tensors = model.state_dict(keep_vars=True)
    stored = {key: value for key, value in tensors.items() if key.startswith(prefix) or heads.get(key) == value.shape}
    # A file holds a tied tensor once, under the name that comes first.
    firsts = {id(tensor): key for key, tensor in reversed(stored.items())}
    return {key: stored[key].detach() for key in reversed(firsts.values())}


def _stored_heads(model: Any, name: Any, kwargs: dict[str, Any]) -> dict[str, torch.Size]:
    """The shapes in the model that was saved. Where that is unknown, only a language model has kept its head."""
    with contextlib.suppress(Exception), torch.device("meta"):
        config = type(model.config).from_pretrained(name, **_hub_options(kwargs))
        saved = config.architectures[0]
        kind = type(model) if saved == type(model).__name__ else getattr(sys.modules["transformers"], saved)
        return {key: tensor.shape for key, tensor in _plain(kind, config).state_dict().items()}
    has_head = model.get_output_embeddings() is not None
    return {key: tensor.shape for key, tensor in model.state_dict().items()} if has_head else {}


def _name_after(model: Any, name: Any, kwargs: dict[str, Any]) -> None:
    """Trainers find the tokenizer and a second copy of the model by this name."""
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if model.can_generate() and kwargs.get("generation_config") is None:
        with contextlib.suppress(OSError):
            model.generation_config = type(model.generation_config).from_pretrained(name, **_hub_options(kwargs))


def _follow_configurations(_: Any) -> None:
    base = f"transformers.configuration_utils:{_config_class().__name__}"
    building.around_constructors(base, lambda _: _configure)


def install() -> None:
    if building.job.shrink:
        when_imported("transformers.configuration_utils", _follow_configurations)
    building.around_constructors("transformers.modeling_utils:PreTrainedModel", _constructor)
    intercept("transformers.modeling_utils:PreTrainedModel.from_pretrained", Layer.MODEL_SIZE, _from_pretrained)
