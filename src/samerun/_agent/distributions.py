"""Which distribution a module really came from. Asking by name would answer for one that another folder shadows.

Names and versions are read from the names of the metadata folders, since parsing each one's files would hold up a job.
"""

import contextlib
import functools
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from samerun._core.checkout import as_in_the_tree

_METADATA = re.compile(r"(.+?)-(\d[^-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_VERSION = re.compile(r"\d[\w.+!-]{0,60}")


class Distribution(NamedTuple):
    name: str
    version: str


def is_listed(file: str) -> bool:
    """Whether an installer put it where it is, as `pip install --target` does in a folder of any name."""
    path = Path(os.path.abspath(file))  # noqa: PTH100 (links stay, as they do on `sys.path`)
    roots = (root for root in _roots() if root in path.parents)
    return any(_owners(root, path.relative_to(root).parts[0].partition(".")[0]) for root in roots)


def installed() -> set[str]:
    """The names of all that could be imported."""
    return {found.name for root in _roots() for found in _listing(root).values()}


def of_package(name: str) -> Distribution | None:
    """Of an imported top-level module. A checkout counts if it is an editable install, or states a version."""
    module = sys.modules.get(name)
    if module is None or (file := file_of(module)) is None:
        return None
    root = file.parents[1] if file.stem == "__init__" else file.parent
    if owners := _owners(root, name):
        # `pip install --target --upgrade` leaves the metadata of what it replaces.
        stated = _stated(module) if len(owners) > 1 else ""
        return next((owner for owner in owners if owner.version == stated), owners[0])
    # A checkout may hold the environment too, which is no part of it.
    checkouts, in_the_tree = () if _listing(root) else _editable(), Path(as_in_the_tree(str(file)))
    if editable := next((found for folder, found in checkouts if folder in in_the_tree.parents), None):
        # Its metadata stays behind when the checkout moves on.
        stated = _stated(sys.modules.get(editable.name.replace("-", "_")))
        return Distribution(editable.name, stated or editable.version)
    return Distribution(_normal(name), stated) if (stated := _stated(module)) else None


def file_of(module: object) -> Path | None:
    """Without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return None
    file = ModuleType.__getattribute__(module, "__dict__").get("__file__")
    return Path(os.path.abspath(file)) if isinstance(file, str) and not file.startswith("<") else None  # noqa: PTH100


def _stated(module: Any) -> str:
    with contextlib.suppress(Exception):
        if _VERSION.fullmatch(version := str(module.__version__)):
            return version
    return ""


def _roots() -> list[Path]:
    return [Path(os.path.abspath(entry)) for entry in sys.path if isinstance(entry, str)]  # noqa: PTH100


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@functools.cache
def _listing(root: Path) -> dict[Path, Distribution]:
    try:
        names = sorted(os.listdir(root))  # noqa: PTH208 (a trial tells this listing from the script's by its caller)
    except OSError:
        return {}
    matches = filter(None, map(_METADATA.fullmatch, names))
    return {root / match[0]: Distribution(_normal(match[1]), match[2]) for match in matches}


@functools.cache
def _owners(root: Path, package: str) -> list[Distribution]:
    listing = _listing(root)
    named = [found for found in listing.values() if found.name == _normal(package)]
    return named or [found for metadata, found in listing.items() if package in _packages(metadata)]


@functools.cache
def _packages(metadata: Path) -> frozenset[str]:
    listed = _read(metadata / "top_level.txt") or _read(metadata / "RECORD")
    return frozenset(re.findall(r"^\w+", listed, re.MULTILINE))


@functools.cache
def _editable() -> list[tuple[Path, Distribution]]:
    """Each with its checkout, innermost first."""
    found = []
    for root in _roots():
        for metadata, distribution in _listing(root).items():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                origin = json.loads(_read(metadata / "direct_url.json"))
                if origin["dir_info"]["editable"]:
                    found.append((Path(unquote(urlsplit(origin["url"]).path)), distribution))
    return sorted(found, key=lambda pair: -len(pair[0].parts))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
