"""Caches are protected like any folder. What libraries download into them is added to the real ones after the run.

So a download is not repeated, while nothing that was there changes, and what the script itself saves there is dropped.
"""

import json
import os
import re
import sys
from types import FrameType

from samerun._agent.sandbox import real
from samerun._agent.sandbox.view import View
from samerun._agent.sandbox.zones import Zone, library_folders
from samerun._agent.user_code import is_installed
from samerun._core.overlay import stamp_of

# As "module:function". Whatever this one writes is in a cache, be it one that the script names.
_INTO_HUB_CACHE = "huggingface_hub.file_download:_hf_hub_download_to_cache_dir"
_DOWNLOADERS = (
    *("huggingface_hub.file_download:", "huggingface_hub._snapshot_download:", "torch.hub:", "open_clip.pretrained:"),
    *("datasets.builder:", "datasets.download.", "datasets.arrow_dataset:_map_single", "tiktoken.load:"),
    *("nltk.downloader:", "sklearn.datasets.", "clip.clip:", "whisper:_download", "kagglehub."),
    "matplotlib.font_manager:",
)
_CACHES = ("~/.cache", "~/.matplotlib", "~/nltk_data", "~/scikit_learn_data")
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME"),
    *("XDG_CACHE_HOME", "TIKTOKEN_CACHE_DIR", "KAGGLEHUB_CACHE", "NLTK_DATA", "SCIKIT_LEARN_DATA", "MPLCONFIGDIR"),
)
_HUB_REPOSITORY = re.compile(r"/(models|datasets|spaces|kernels)--[^/]+/refs/")
_LIBRARIES = tuple(f"{os.path.realpath(folder)}/" for folder in library_folders())


def note(view: View, path: str, finished: bool = True) -> None:
    """Called for each file that Python code makes. A `finished` one has its last contents."""
    # Without its bytecode, a library that was installed uncompiled would be compiled in every run.
    is_bytecode = path.endswith(".pyc") and (path.startswith(_LIBRARIES) or is_installed(path))
    if not (is_bytecode or _is_download(path)) or (place := view.locate(path, follow=False)).zone is Zone.DIRECT:
        return
    status = real.status_of(view.source(place)) if finished and not place.is_folder else None
    log = real.open_descriptor(view.layout.downloads, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    with os.fdopen(log, "wb", buffering=0) as lines:
        lines.write(json.dumps([path, status and stamp_of(status)]).encode() + b"\n")


def _is_download(path: str) -> bool:
    callers = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        callers.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")
        frame = frame.f_back
    if not any(caller.startswith(_DOWNLOADERS) for caller in callers):
        return False
    named = [*_CACHES, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    caches = tuple(f"{os.path.realpath(os.path.expanduser(folder))}/" for folder in named)  # noqa: PTH111
    return _INTO_HUB_CACHE in callers or path.startswith(caches) or bool(_HUB_REPOSITORY.search(path))
