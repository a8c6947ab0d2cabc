"""Which folders are written directly, and not through the overlay."""

import getpass
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samerun.inject.intercept import Call, Layer, intercept
from samerun.sandbox import real

_PROJECT = "SAMERUN_PROJECT"
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"),
    *("HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"),
    *("KAGGLEHUB_CACHE", "MPLCONFIGDIR", "PYTHONPYCACHEPREFIX"),
)
# Not the whole of ~/.cache: some projects keep their checkpoints there.
_IN_XDG_CACHE = (
    *("huggingface", "torch", "torch_extensions", "clip", "whisper", "kagglehub"),
    *("matplotlib", "fontconfig", "pip", "uv", "flashinfer", "vllm"),
)
_IN_HOME = (".triton", ".nv", ".cupy", "nltk_data", "scikit_learn_data")


class Zones:
    """By real path, whether a folder is written directly. The innermost one around a path decides."""

    def __init__(self) -> None:
        self.direct: dict[str, bool] = {}
        self._home = os.path.realpath(_expand("~"))

    def add_cache(self, folder: str | Path) -> None:
        path = os.path.realpath(_expand(folder))
        # HF_HOME=$HOME must not open all of the home folder to the script.
        if not f"{self._home}/".startswith(f"{path.rstrip('/')}/") and path != "/tmp":
            self.direct.setdefault(path, True)


def library_folders() -> set[str]:
    return {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}


def initial(passthrough: Iterable[str | Path]) -> Zones:
    zones = Zones()
    # The folder that the run started in stays protected even when it is, or lies in, a cache.
    project = Path(os.environ.setdefault(_PROJECT, real.getcwd()))
    given = [Path(folder).resolve() for folder in passthrough]
    if not any(project.is_relative_to(folder) for folder in given):
        zones.direct[str(project)] = False
    zones.direct.update(dict.fromkeys(("/dev", "/proc", "/sys", *map(str, given)), True))
    temporary = Path(os.environ.get("TMPDIR") or "/tmp")
    caches: list[str | Path] = [*library_folders(), temporary / "ray", temporary / f"torchinductor_{_user()}"]
    for folder in (*caches, *(f"~/{name}" for name in _IN_HOME), *_named_caches()):
        zones.add_cache(folder)
    return zones


def follow_caches(zones: Zones) -> None:
    """Scripts also choose their caches as they run."""

    def set_variable(call: Call, name: Any, value: Any) -> None:
        call(name, value)
        for folder in _caches_under(os.fsdecode(name), os.fsdecode(value)):
            zones.add_cache(folder)

    def download(call: Call, *args: Any, **kwargs: Any) -> Any:
        if cache := kwargs.get("cache_dir"):
            repository = args[0] if args else kwargs.get("repo_id", "")
            folder = "--".join([f"{kwargs.get('repo_type') or 'model'}s", *repository.split("/")])
            for name in (folder, ".locks", "blobs"):
                zones.add_cache(Path(cache, name))
        return call(*args, **kwargs)

    intercept("os:putenv", Layer.SANDBOX, set_variable)
    intercept("huggingface_hub.file_download:hf_hub_download", Layer.SANDBOX, download)
    intercept("huggingface_hub._snapshot_download:snapshot_download", Layer.SANDBOX, download)


def _expand(folder: str | Path) -> str:
    # Unlike Path's, this one does not fail for a user with no home folder, as in some containers.
    return os.path.expandvars(os.path.expanduser(folder))  # noqa: PTH111


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def _named_caches() -> list[Path]:
    named = {"XDG_CACHE_HOME": "~/.cache", **{name: value for name, value in os.environ.items() if value}}
    return [folder for name, value in named.items() for folder in _caches_under(name, value)]


def _caches_under(variable: str, value: str) -> list[Path]:
    if not value:
        return []
    if variable == "XDG_CACHE_HOME":
        return [Path(value, name) for name in _IN_XDG_CACHE]
    if variable == "TORCH_HOME":
        return [Path(value, "hub")]
    return [Path(value)] if variable in _CACHE_VARIABLES else []
