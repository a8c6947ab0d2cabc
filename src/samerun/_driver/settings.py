"""How a check is run and judged: the defaults, under the project's settings file, under flags."""

import difflib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import msgspec

from samerun._core.errors import SamerunError
from samerun._core.jobs import Arithmetic
from samerun._driver.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


_FINITE = sys.float_info.max

# Each description completes "... must be".
_Switch = Annotated[bool, msgspec.Meta(description="true or false, without quotes")]
_Count = Annotated[int, msgspec.Meta(ge=0, description="a whole number, 0 or more")]
_Positive = Annotated[int, msgspec.Meta(ge=1, description="a whole number, 1 or more")]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=_FINITE, description="a number of seconds, 0 or more")]
_Patience = Annotated[float, msgspec.Meta(gt=0, le=_FINITE, description="a number of seconds above 0")]
_Precision = Annotated[Arithmetic, msgspec.Meta(description="one of " + ", ".join(get_args(Arithmetic)))]
_Codes = Annotated[tuple[str, ...], msgspec.Meta(description='a list such as ["shared-noise"]')]
_Place = Annotated[Path, msgspec.Meta(description="a path")]
_Places = Annotated[tuple[Path, ...], msgspec.Meta(description='a list such as ["config.yaml"]')]


@dataclass(frozen=True)
class Settings:
    """`max_samples` is per side, and 0 lifts the limit. `timeout` counts seconds without progress."""

    accept: _Codes = ()
    max_samples: _Count = 20_000
    train_seconds: _Seconds = 60
    skim_seconds: _Seconds = 420
    max_processes: _Positive | None = None
    timeout: _Patience = 300
    time_limit: _Seconds = 0
    replay: _Switch = True
    try_fixes: _Switch = True
    replay_steps: _Positive = 3
    require_proof: _Switch = True
    fix: _Switch = False
    compiled: _Switch = True
    precision: _Precision | None = None
    templates: _Places = ()
    scratch: _Place | None = None
    diff: _Switch = False
    repro: _Place | None = None
    resume_at: _Positive | None = None
    keep: _Place | None = None
    shrink: _Switch = False


# A value that is given is never None.
_KINDS = {
    name: get_args(hint)[0] if type(None) in get_args(hint) else hint
    for name, hint in get_type_hints(Settings, include_extras=True).items()
}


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


def _field_name(key: str, prefix: str) -> str:
    name = key.replace("-", "_")
    if name not in _KINDS:
        keys = [known.replace("_", "-") for known in _KINDS]
        advice = _suggestion(key, keys) or f"The settings are: {', '.join(keys)}."
        raise SamerunError(f"{prefix}{key!r} is not a setting. {advice}")
    return name


def _converted(name: str, value: Any, origin: str, base: Path) -> Any:
    def as_path(_: type, given: Any) -> Path:
        if not isinstance(given, str | Path) or given == "" or "\0" in str(given):
            raise TypeError
        try:
            return base / Path(given).expanduser()
        except RuntimeError:
            raise SamerunError(f"{origin}: {str(given)!r} starts with a home folder that does not exist.") from None

    try:
        converted = msgspec.convert(value, _KINDS[name], dec_hook=as_path)
    except msgspec.ValidationError:
        raise SamerunError(f"{origin} must be {get_args(_KINDS[name])[1].description}, not {value!r}.") from None
    for code in converted if name == "accept" else ():
        require_known_code(code, f"{origin}: ")
    return converted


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
