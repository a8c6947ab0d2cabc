"""Of the Hugging Face Hub's calls, only those that are known to read go out. The rest return as if they had."""

import functools
import inspect
import re
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept, together
from samerun._agent.sandbox.outgoing.unsent import Unsent

_READING = re.compile(
    r"(download|fetch|get|inspect|list|parse|read|resolve|search|verify|wait_for)_\w+|\w+_(download|exists|info)"
    r"|auth_check|whoami|run_as_future"
)
_COMMITTING = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_NO_COMMIT = "0" * 40


def install() -> None:
    when_imported("huggingface_hub.hf_api", _disable_changes)


def _disable_changes(api: ModuleType) -> None:
    with together():
        public = [name for name, value in vars(api.HfApi).items() if inspect.isfunction(value) and name[0] != "_"]
        for name in [name for name in public if not _READING.fullmatch(name)]:
            # The module's functions are methods that were bound before the class was patched.
            if hasattr(api, name):
                intercept(f"{api.__name__}:{name}", Layer.SANDBOX, functools.partial(_pretend, api, name, 0))
            intercept(f"{api.__name__}:HfApi.{name}", Layer.SANDBOX, functools.partial(_pretend, api, name, 1))


def _pretend(api: ModuleType, name: str, first: int, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Answer with what scripts go on to use."""
    result = Unsent()
    if name == "sync_bucket" and _is_local(args[first + 1] if len(args) > first + 1 else kwargs.get("dest")):
        return call(*args, **kwargs)
    if name == "create_repo":
        result = api.RepoUrl(_address(api, args[first] if len(args) > first else kwargs["repo_id"]))
    elif name in _COMMITTING:
        address = f"{_address(api, kwargs.get('repo_id', 'unsent'))}/commit/{_NO_COMMIT}"
        result = api.CommitInfo(commit_url=address, commit_message="", commit_description="", oid=_NO_COMMIT)
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _is_local(destination: object) -> bool:
    return destination is not None and "://" not in str(destination)


def _address(api: ModuleType, repository: str) -> str:
    return f"{api.api.endpoint}/{repository if '/' in repository else f'unsent/{repository}'}"
