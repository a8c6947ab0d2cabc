"""Notes where a framework, which passes the epoch's number on to the samplers, leaves one out or sets it back."""

import functools
import inspect
from typing import Any

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import loaders
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import leading_into, user_stack
from samerun._core.record import schema

_MOST_EVENTS = 16

# The number that each sampler was last given.
_epochs: ByIdentity[Any] = ByIdentity()


class _Noted:
    events = 0


def _tell(call: Call, loader: Any, /, epoch: Any, *args: Any, **kwargs: Any) -> Any:
    samplers = _samplers(loader) or []
    reached: dict[int, Any] = {}

    def listen(sampler: Any, set_epoch: Call, *given: Any, **named: Any) -> Any:
        reached[id(sampler)] = epoch
        return set_epoch(*given, **named)

    # What a sampler does with the number is its own affair, so only the call itself shows that it arrived.
    for sampler in samplers:
        vars(sampler)["set_epoch"] = functools.partial(listen, sampler, sampler.set_epoch)
    try:
        return call(loader, epoch, *args, **kwargs)
    finally:
        for sampler in samplers:
            vars(sampler).pop("set_epoch", None)
        _note(call, epoch, samplers, reached)


@guarded
def _samplers(loader: Any) -> list[Any]:
    """Only the innermost chooses the order. Those around it divide its indices."""
    found = list(loaders.samplers_of(loader)) if hasattr(loader, "_index_sampler") else []
    told = [one for one in found if hasattr(type(one), "set_epoch") and hasattr(one, "__dict__")]
    return [one for one in told[-1:] if "set_epoch" not in vars(one)]


@guarded
def _note(call: Any, epoch: Any, samplers: list[Any], reached: dict[int, Any]) -> None:
    record = recorder()
    noted = record.state(_Noted)
    for sampler in samplers if type(epoch) is int and noted.events < _MOST_EVENTS else ():
        stack, before = user_stack(), _epochs.get(sampler)
        if id(sampler) not in reached and epoch:
            site = record.site(leading_into(stack, inspect.unwrap(call)))
            record.add(schema.EpochLost("withheld", position().steps, site))
            noted.events += 1
        elif id(sampler) in reached:
            _epochs[sampler] = epoch
            # Where the user's own line makes the call, the number is theirs.
            if before is not None and epoch < before and stack and stack[0].inside:
                record.add(schema.EpochLost("set back", position().steps, record.site(stack)))
                noted.events += 1


def install() -> None:
    for target in frameworks.every(lambda one: one.telling_the_epoch):
        intercept(target, Layer.DESCRIPTION, _tell)
