"""timm: every model goes through one builder, with its sizes as arguments or in a dataclass."""

import dataclasses
import functools
import inspect
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.model_size import building, memory, sizes, weights

_making_up = building.Nesting()
_building = building.Nesting()


def _build(call: Call, /, model_cls: Any, variant: str, pretrained: bool, *args: Any, **kwargs: Any) -> Any:
    if _building.is_inside:
        return call(model_cls, variant, pretrained, *args, **kwargs)
    plain = functools.partial(call, model_cls, variant, False)
    with _building.entered():
        smaller = dict(kwargs)
        changed = _shrink(model_cls, smaller)
        if changed and _can_be_built(building.on_copies(plain, *args, **smaller)):
            kwargs = smaller
        else:
            changed = {}
        memory.require_room(variant, building.on_copies(plain, *args, **kwargs))
        if changed:
            with _making_up.entered():
                model = call(model_cls, variant, pretrained, *args, **kwargs)
        else:
            model = call(model_cls, variant, pretrained, *args, **kwargs)
    memory.hold(model)
    building.note(model_cls.__name__, model, changed, _source(model.pretrained_cfg) if pretrained else "")
    return model


def _can_be_built(build: Call) -> bool:
    """Some families derive their stages from the depth, and bear no other."""
    try:
        with weights.sketching("cpu"):
            build()
    except Exception:
        return False
    return True


def _shrink(kind: Any, kwargs: dict[str, Any]) -> dict[str, list[Any]]:
    """Changes `kwargs`."""
    if not (how := building.job.shrink):
        return {}
    config: Any = kwargs.get("model_cfg")
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        values = vars(config) | {name: value for name, value in kwargs.items() if name in vars(config)}
        new = sizes.smaller(values, how)
        kwargs |= {name: value for name, value in new.items() if name in kwargs}
        kwargs["model_cfg"] = dataclasses.replace(config, **new)
    else:
        values = {name: one.default for name, one in inspect.signature(kind).parameters.items()} | kwargs
        new = sizes.smaller(values, how)
        kwargs |= new
    return {name: [values[name], value] for name, value in new.items()}


def _source(origin: dict[str, Any]) -> str:
    if file := origin.get("file"):
        return weights.source_of(file)
    return str(origin.get("hf_hub_id") or origin.get("url") or origin.get("architecture"))


def _load(call: Call, model: Any, /, *args: Any, **kwargs: Any) -> None:
    if not _making_up.is_inside:
        call(model, *args, **kwargs)
        return
    origin = model.pretrained_cfg
    heads = origin.get("classifier") or ()
    # As timm does, a classifier for other classes stays as it was initialised.
    is_new = kwargs.get("num_classes") != origin.get("num_classes")
    new = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads) if is_new)
    weights.make_up(((name, p) for name, p in model.named_parameters() if not name.startswith(new)), _source(origin))


def install() -> None:
    intercept("timm.models._builder:build_model_with_cfg", Layer.MODEL_SIZE, _build)
    if building.job.shrink:
        intercept("timm.models._builder:load_pretrained", Layer.MODEL_SIZE, _load)
