"""The one place where a result loses its secrets, so that no format has to think of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from samerun._core.errors import SamerunError
from samerun._core.findings import Check, Location, Result
from samerun._core.secrets import Secrets

# All but the patch are samerun's own words, which programs match on, and a weak password may be one of them.
_AS_THEY_ARE = ("patch", "code", "codes", "severity", "status", "part", "ending", "kind")


def without_secrets(result: Result, secrets: Secrets) -> Result:
    """The patch must apply and a location must open, so those stay. `report.source` hides what it reads there."""
    hide = functools.cache(secrets.hide)

    def hidden(value: Any) -> Any:
        if isinstance(value, str):
            return hide(value)
        if isinstance(value, Mapping):
            return {hidden(key): hidden(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(hidden, value))
        if not dataclasses.is_dataclass(value) or isinstance(value, type | Location):
            return value
        kept = (*_AS_THEY_ARE, "name") if isinstance(value, Check) else _AS_THEY_ARE
        names = [field.name for field in dataclasses.fields(value) if field.name not in kept]
        return dataclasses.replace(value, **{name: hidden(getattr(value, name)) for name in names})

    clean: Result = hidden(result)
    return clean


@contextlib.contextmanager
def errors_without(secrets: Secrets) -> Iterator[None]:
    """An error quotes a side's traceback and log, which may echo a secret of the command without its name."""
    try:
        yield
    except SamerunError as error:
        error.args = (secrets.hide(str(error), is_source=True),)
        raise
