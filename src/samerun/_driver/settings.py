"""How a check is run and judged: the defaults, under the project's settings file, under flags."""

import difflib
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from samerun._core.errors import SamerunError
from samerun._core.jobs import Arithmetic
from samerun._driver.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Settings:
    """`max_samples` is per side, and 0 lifts the limit. `timeout` counts seconds without progress."""

    accept: tuple[str, ...] = ()
    max_samples: int = 20_000
    train_seconds: float = 60
    skim_seconds: float = 420
    max_processes: int | None = None
    timeout: float = 300
    replay: bool = True
    replay_steps: int = 3
    require_proof: bool = True
    fix: bool = False
    precision: Arithmetic | None = None
    templates: tuple[Path, ...] = ()
    scratch: Path | None = None
    diff: bool = False
    repro: Path | None = None
    resume_at: int | None = None
    keep: Path | None = None


def load_settings(folder: Path, **flags: Any) -> Settings:
    """Read the settings file nearest to `folder`, and lay `flags` over it. A flag that is None was not given."""
    return Settings(**chosen_settings(folder, **flags))


def chosen_settings(folder: Path, **flags: Any) -> dict[str, Any]:
    """Only the values that the file or the flags give."""
    values: dict[str, Any] = {}
    if found := _nearest_table(folder.absolute()):
        file, table = found
        for key, value in table.items():
            name = _field_name(key, f"{file}: ")
            if name in values:
                raise SamerunError(f"{file}: `{key}` is set twice, in two spellings. Keep one.")
            values[name] = _converted(name, value, f"{file}: `{key}`", file.parent)
    for key, value in flags.items():
        name = _field_name(key, "")
        if value is not None:
            values[name] = _converted(name, value, "--" + name.replace("_", "-"), folder.absolute())
    return values


def require_known_code(code: str, prefix: str = "") -> None:
    from samerun._driver.rules import explanations

    if code not in explanations():
        advice = _suggestion(code, explanations()) or "`samerun rule` lists them."
        raise SamerunError(f"{prefix}{code!r} is not a finding code. {advice}")


class _Kind(NamedTuple):
    description: str
    fits: Callable[[Any], bool]


def _whole_number(least: int) -> _Kind:
    return _Kind(f"a whole number, {least} or more", lambda value: type(value) is int and value >= least)


def _list_of(item: _Kind, example: str) -> _Kind:
    return _Kind(
        f"a list such as {example}", lambda value: isinstance(value, list | tuple) and all(map(item.fits, value))
    )


_SWITCH = _Kind("true or false, without quotes", lambda value: isinstance(value, bool))
_CODE = _Kind("a finding code", lambda value: isinstance(value, str))
_PATH = _Kind("a path", lambda value: isinstance(value, str | Path) and value != "" and "\0" not in str(value))
_SECONDS = _Kind("a number of seconds, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < math.inf)
_KINDS = {
    "accept": _list_of(_CODE, '["shared-noise"]'),
    "max_samples": _whole_number(0),
    "train_seconds": _SECONDS,
    "skim_seconds": _SECONDS,
    "max_processes": _whole_number(1),
    "timeout": _Kind("a number of seconds above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf),
    "replay": _SWITCH,
    "replay_steps": _whole_number(1),
    "require_proof": _SWITCH,
    "fix": _SWITCH,
    "precision": _Kind("one of " + ", ".join(get_args(Arithmetic)), lambda value: value in get_args(Arithmetic)),
    "templates": _list_of(_PATH, '["config.yaml"]'),
    "scratch": _PATH,
    "diff": _SWITCH,
    "repro": _PATH,
    "resume_at": _whole_number(1),
    "keep": _PATH,
}


def _field_name(key: str, prefix: str) -> str:
    name = key.replace("-", "_")
    if name not in _KINDS:
        keys = [known.replace("_", "-") for known in _KINDS]
        advice = _suggestion(key, keys) or f"The settings are: {', '.join(keys)}."
        raise SamerunError(f"{prefix}{key!r} is not a setting. {advice}")
    return name


def _converted(name: str, value: Any, origin: str, base: Path) -> Any:
    kind = _KINDS[name]
    if not kind.fits(value):
        raise SamerunError(f"{origin} must be {kind.description}, not {value!r}.")
    if name == "accept":
        for code in value:
            require_known_code(code, f"{origin}: ")
        return tuple(value)
    if name == "templates":
        return tuple(_path(item, origin, base) for item in value)
    return _path(value, origin, base) if kind is _PATH else value


def _path(value: str | Path, origin: str, base: Path) -> Path:
    try:
        return base / Path(value).expanduser()
    except RuntimeError:
        raise SamerunError(f"{origin}: {str(value)!r} starts with a home folder that does not exist.") from None


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.strip().lower().replace("_", "-"), list(known), n=1)
    return f"Did you mean `{close[0]}`?" if close else ""


def _nearest_table(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    for parent in (folder, *folder.parents):
        own, shared = parent / "samerun.toml", parent / "pyproject.toml"
        if own.is_file():
            return own, _own_table(_parse(own, _read(own)))
        # A pyproject.toml that never names samerun is other tools' business, even when it is broken.
        if shared.is_file() and "samerun" in (text := _read(shared)):
            tools = _parse(shared, text).get("tool")
            if isinstance(tools, dict) and "samerun" in tools:
                if not isinstance(tools["samerun"], dict):
                    raise SamerunError(f"{shared}: `tool.samerun` must be a table that starts with [tool.samerun].")
                return shared, tools["samerun"]
    return None


def _own_table(table: dict[str, Any]) -> dict[str, Any]:
    """People copy the [tool.samerun] header into samerun.toml, where it can mean only one thing."""
    for header in ("tool", "samerun"):
        if list(table) == [header] and isinstance(table[header], dict):
            table = table[header]
    return table


def _read(file: Path) -> str:
    try:
        return decode(file.read_bytes())
    except OSError as error:
        raise SamerunError(f"cannot read {file}: {error.strerror}.") from None


def _parse(file: Path, text: str) -> dict[str, Any]:
    try:
        table: dict[str, Any] = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SamerunError(f"{file} is not valid TOML: {error}.") from None
    return table
