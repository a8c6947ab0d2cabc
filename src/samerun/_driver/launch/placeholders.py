"""The placeholders that commands and configuration templates may hold."""

import re
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._driver.text import rewrite

_NAME = r"(?:[0-9]+[/*])?n|seed"
_PATTERN = re.compile(rf"\{{(?P<escaped>\{{(?:{_NAME})\}})\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")
_LARGEST_TEMPLATE = 50_000_000


def expand(text: str, *, n: int | None = None, seed: int | None = None) -> str:
    """Fill in `{n}`, `{32/n}`, `{8*n}` and `{seed}`. `{{n}}` gives `{n}`; `${...}` and other braces stay."""
    return _PATTERN.sub(lambda match: match["escaped"] or str(_value(match["name"], n, seed)), text)


def expand_template(file: Path, *, n: int | None = None, seed: int | None = None) -> bytes:
    """What a script reads in place of `file`: the same bytes, but for the placeholders."""

    def expanded(text: str) -> str:
        if "\0" in text:
            raise SamerunError("this is not text, or is UTF-16 with no byte-order mark. Save it as UTF-8.")
        return expand(text, n=n, seed=seed)

    try:
        with file.open("rb") as stream:
            content = stream.read(_LARGEST_TEMPLATE + 1)
        if len(content) > _LARGEST_TEMPLATE:
            raise SamerunError(f"a template may have at most {_LARGEST_TEMPLATE // 1_000_000} MB.")
        return rewrite(content, expanded)
    except OSError as error:
        raise SamerunError(f"--template: cannot read {file}: {error.strerror}.") from None
    except SamerunError as error:
        raise SamerunError(f"{file}: {error}") from None


def _value(name: str, n: int | None, seed: int | None) -> int:
    if name == "seed":
        if seed is None:
            raise _no_value(name, "only `trials` and `why` choose seeds")
        return seed
    if n is None:
        raise _no_value(name, "the number of processes comes from -n")
    require_processes(n)
    if "/" not in name:
        return n * int(name.rpartition("*")[0] or 1)
    total = int(name.removesuffix("/n"))
    if total % n:
        raise SamerunError(
            f"{{{name}}} leaves a remainder with {n} processes: {total} is not a multiple of {n}. "
            f"Use a multiple, such as {{{total + n - total % n}/n}}, or another number of processes."
        )
    return total // n


def require_processes(n: int) -> None:
    if n < 1:
        raise SamerunError(f"The number of processes must be at least 1, not {n}.")


def _no_value(name: str, reason: str) -> SamerunError:
    return SamerunError(
        f"{{{name}}} has no value here: {reason}. Write the number, or {{{{{name}}}}} to pass the braces on."
    )
