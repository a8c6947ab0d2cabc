"""diffusers: a model's configuration is the arguments of its constructor."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.model_size import building, memory, sizes, weights

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
_WEIGHTS = ["*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx*", "*.pb", "*.h5", "*.gguf"]

_building = building.Nesting()


def _smaller(kind: Any, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not (how := building.job.shrink):
        return {}
    values = {name: given.get(name, one.default) for name, one in inspect.signature(kind.__init__).parameters.items()}
    return {name: [values[name], value] for name, value in sizes.smaller_diffuser(values, how).items()}


def _constructor(kind: Any) -> Handler:
    def construct(call: Call, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if _building.is_inside:
            call(model, *args, **kwargs)
            return
        names = list(inspect.signature(kind.__init__).parameters)[1:]
        if changed := _smaller(kind, given := dict(zip(names, args, strict=False)) | kwargs):
            args, kwargs = (), given | {name: new for name, (_, new) in changed.items()}
        with _building.entered():
            memory.require_room(kind.__name__, building.on_copies(kind, *args, **kwargs))
            call(model, *args, **kwargs)
        memory.hold(model)
        building.note(kind.__name__, model, changed)

    return construct


def _from_pretrained(call: Call, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    if name is None or not (building.job.shrink or memory.is_watched()):
        return call(kind, *args, **kwargs)
    try:
        config = kind.load_config(name, **{key: kwargs[key] for key in (*_HUB, "subfolder") if key in kwargs})
    except OSError:
        return call(kind, *args, **kwargs)
    config |= {key: value for key, value in kwargs.items() if key in inspect.signature(kind.__init__).parameters}
    changed = _smaller(kind, config)
    is_quantized = config.get("quantization_config") or kwargs.get("quantization_config")
    if changed and is_quantized:
        building.refuse(f"{name} cannot be shrunk, since it is quantized. Check it without quantization.")
    build = building.on_copies(kind.from_config, config | {key: new for key, (_, new) in changed.items()})
    dtype = memory.floating(kwargs.get("dtype")) or memory.floating(kwargs.get("torch_dtype"))
    source = weights.source_of(name, kwargs.get("subfolder"), kwargs.get("revision"), kwargs.get("variant"))
    with _building.entered():
        if memory.loads_into_memory() and not (
            is_quantized or kwargs.get("device_map") or kwargs.get("parallel_config")
        ):
            memory.require_room(kind.__name__, build, dtype)
        loaded = _made_up(build, name, source, dtype, kwargs) if changed else call(kind, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    memory.hold(model)
    building.note(kind.__name__, model, changed, source)
    return loaded


def _made_up(build: Call, name: Any, source: str, dtype: torch.dtype | None, kwargs: dict[str, Any]) -> Any:
    with weights.apart():
        model = build()
    weights.make_up(model.named_parameters(), source)
    kept = set(model._keep_in_fp32_modules or ())
    for key, tensor in model.state_dict(keep_vars=True).items():
        if dtype and tensor.is_floating_point() and kept.isdisjoint(key.split(".")):
            tensor.data = tensor.data.to(dtype)
    model.register_to_config(_name_or_path=name)
    model.eval()
    nothing_amiss: dict[str, list[str]] = {
        key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    }
    return (model, nothing_amiss) if kwargs.get("output_loading_info") else model


def _download(_: Call, kind: Any, /, pretrained_model_name: str, **kwargs: Any) -> Any:
    """A pipeline fetches all its parts at once, and then loads each from that folder."""
    options = {key: kwargs[key] for key in _HUB if key in kwargs and key != "proxies"}
    return sys.modules["huggingface_hub"].snapshot_download(pretrained_model_name, ignore_patterns=_WEIGHTS, **options)


def install() -> None:
    building.around_constructors("diffusers.models.modeling_utils:ModelMixin", _constructor)
    intercept("diffusers.models.modeling_utils:ModelMixin.from_pretrained", Layer.MODEL_SIZE, _from_pretrained)
    if building.job.shrink:
        intercept("diffusers.pipelines.pipeline_utils:DiffusionPipeline.download", Layer.MODEL_SIZE, _download)
