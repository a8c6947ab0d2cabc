"""Settings in a form that a record may hold: people share records, and commit them."""

import dataclasses
import enum
import math
import numbers
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from samerun._core.secrets import Secrets

_MOST_SETTINGS = 256
_MOST_ITEMS = 8
_DEEPEST = 4

_NAME = re.compile(r"[A-Za-z][\w.]{0,60}", re.ASCII)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(r"\w*(token|key|secret|passw(or)?d|passphrase)|pass|pwd?|pin|auth\w*|cred\w*|cookie|login")
# These differ from run to run or from rank to rank, or say where results go. The sandbox changes some.
_INCIDENTAL = re.compile(
    r"dir|folder|path|file|output|out|name|id|url|uri|host|addr|address|port|user|email|project|time|timestamp|date"
    r"|log|logging|logger|report|hub|tqdm|wandb|comet|mlflow|tensorboard|trackio|monitor|profiler"
)
# A process's rank, unlike an adapter's.
_RANK = re.compile(r"((local|global|node|machine|process)_)?rank|(local_)?process_index")
# A setting with such a name chooses among a few words. Any other text may be private.
_CHOICE = re.compile(r"type|strategy|optim|optimizer|scheduler|precision|backend|mode|dtype|device|algorithm|fsdp|impl")
_WORD = re.compile(r"[A-Za-z0-9][\w .+-]{0,39}", re.ASCII)
_PATH_OR_TIME = re.compile(r"[/\\]|\d{6}|\d\d[-_:]\d\d[-_:]\d\d")


def shareable(values: Mapping[str, Any]) -> dict[str, str]:
    """Flat, with dots in the names. Secrets and what is incidental are left out, and free text becomes a digest."""
    secrets = Secrets()
    shown = ((name, _shown(name, value, secrets)) for name, value in _flat(values, "", secrets))
    return dict([(name, text) for name, text in shown if text is not None][:_MOST_SETTINGS])


def digest_of_arguments(arguments: Sequence[str]) -> int:
    """Of all but whole numbers, which may only divide the batch, and options that say where results go."""
    secrets, option, kept = Secrets(), "", []
    for word in (part for argument in arguments for part in argument.split("=", 1)):
        if word.startswith("-") and _NAME.fullmatch(name := word.lstrip("-").replace("-", "_")):
            option = name
        elif not word.isdigit() and not re.search(r"out|log|save|run_name|wandb", option) and not _is_secret(option):
            kept.append(word)
    return _digest(secrets.hide(" ".join(kept)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def _is_secret(name: str) -> bool:
    return any(map(_SECRET.fullmatch, _words(name)))


def _flat(values: Mapping[Any, Any], prefix: str, secrets: Secrets) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or secrets.hide(name) != name:
            continue
        if any(map(_INCIDENTAL.fullmatch, _words(name))) or _RANK.fullmatch(name):
            continue
        if _is_secret(name) and not isinstance(value, bool):
            continue
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if not (isinstance(value, Mapping) and value):
            yield prefix + name, value
        elif prefix.count(".") < _DEEPEST:
            yield from _flat(value, f"{prefix}{name}.", secrets)


def _shown(name: str, value: Any, secrets: Secrets) -> str | None:
    """Releases spell "nothing" and whole numbers in several ways, which must not pass for differences."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str) else value.name
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is None or (isinstance(value, str | list | tuple | Mapping) and not value):
        return "None"
    if isinstance(value, bool | numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real):
        return f"{float(value):.10g}" if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        items = [_shown(name, item, secrets) for item in value[: 8 * _MOST_ITEMS]]
        listed = ", ".join(map(str, items))
        return None if None in items else f"[{listed}]" if len(items) <= _MOST_ITEMS else _stand_in("list", listed)
    if not isinstance(value, str) or _PATH_OR_TIME.search(value) or secrets.hide(value) != value:
        return None
    is_choice = any(map(_CHOICE.fullmatch, _words(name.rpartition(".")[2]))) and _WORD.fullmatch(value)
    return value if is_choice else _stand_in("text", value)


def _stand_in(kind: str, text: str) -> str:
    return f"<{kind} {_digest(text):04x}>"


def _digest(text: str) -> int:
    """Short, so that very many texts share each."""
    return zlib.crc32(text.encode(errors="replace")) & 0xFFFF
