"""Notes where a framework, which passes the epoch's number on to the samplers, leaves one out or sets it back."""

import inspect
import sys
from typing import Any, Literal

from samerun._agent import frameworks
from samerun._agent.distributions import file_of
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import loaders
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import is_users_file, leading_into, user_stack
from samerun._core.record import schema

_MOST_EVENTS = 16

# The number that each sampler was last given.
_epochs: ByIdentity[Any] = ByIdentity()


class _Noted:
    events = 0


def _tell(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    epoch = kwargs.get("epoch", args[-1] if args else None)
    if type(epoch) is not int or not args or (sampler := _sampler(args[0])) is None:
        return call(*args, **kwargs)
    # The script may have told the sampler itself.
    before, set_epoch, has_arrived = vars(sampler).get("epoch", _epochs.get(sampler)), sampler.set_epoch, False

    def listen(*given: Any, **named: Any) -> Any:
        nonlocal has_arrived
        has_arrived, _epochs[sampler] = True, epoch
        return set_epoch(*given, **named)

    # What a sampler does with the number is its own affair, so only the call itself shows that it arrived.
    vars(sampler)["set_epoch"] = listen
    try:
        result = call(*args, **kwargs)
    finally:
        vars(sampler).pop("set_epoch", None)
    if not has_arrived and epoch and before != epoch:
        _note("withheld", inspect.unwrap(call))
    elif has_arrived and type(before) is int and epoch < before:
        _note("set back", None)
    return result


@guarded
def _sampler(loader: Any) -> Any:
    """The one that the framework owes the number: the script's outermost, or else the one inside all wrappers."""
    found = list(loaders.samplers_of(loader)) if hasattr(loader, "_index_sampler") else [None]
    owed = next(filter(_is_the_users, found), found[-1])
    can_listen = hasattr(type(owed), "set_epoch") and "set_epoch" not in getattr(owed, "__dict__", ["set_epoch"])
    return owed if can_listen else None


def _is_the_users(sampler: Any) -> bool:
    module = type(sampler).__module__
    return module == "__main__" or is_users_file(str(file_of(sys.modules.get(module)) or "<built-in>"), module)


@guarded
def _note(how: Literal["withheld", "set back"], function: Call | None) -> None:
    record, stack = recorder(), leading_into(user_stack(), function)
    noted = record.state(_Noted)
    # Where the user's own line makes the call, the number is theirs.
    if stack and stack[0].inside and noted.events < _MOST_EVENTS:
        noted.events += 1
        record.add(schema.EpochLost(how, position().steps, record.site(stack)))


def install() -> None:
    for target in frameworks.every(lambda one: one.telling_the_epoch):
        intercept(target, Layer.DESCRIPTION, _tell)
