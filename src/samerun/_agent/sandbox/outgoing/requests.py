"""Refuse each HTTP request of a tracker's or hub's library that is not known to only read.

The other modules here answer the usual calls before they get so far, so that the script can go on.
"""

import json
import re
import sys
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.sandbox.outgoing.unsent import refuse
from samerun._agent.user_code import is_users

_LIBRARIES = {
    *("aim", "clearml", "comet_ml", "huggingface_hub", "lightning_sdk", "litlogger", "litmodels", "mlflow"),
    *("neptune", "neptune_scale", "swanlab", "trackio", "wandb"),
}
# By name, since outside site-packages they would count as the script's own code.
_TRANSPORTS = ("httpx", "httpx2", "requests", "urllib3")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# Questions that are asked with POST.
_READING_PATHS = re.compile(r"/paths-info(/|$)|/validate-yaml$|/v1/auth/login$")
_ASKS_A_MODEL = "huggingface_hub.inference"
_GRAPHQL_TEXT = re.compile(r'"""(?:\\"""|.)*?"""|"(?:\\.|[^"\\])*"|#[^\n]*', re.DOTALL)


def install() -> None:
    intercept("urllib3.connectionpool:HTTPConnectionPool.urlopen", Layer.SANDBOX, _urlopen)
    intercept("urllib.request:AbstractHTTPHandler.do_open", Layer.SANDBOX, _open)
    for client in ("httpx:Client", "httpx:AsyncClient", "httpx2:Client", "httpx2:AsyncClient"):
        intercept(f"{client}.send", Layer.SANDBOX, _send)


def only_queries(graphql: str) -> bool:
    return not re.search(r"(^|})[\s,]*mutation\b", _GRAPHQL_TEXT.sub(" ", graphql))


def _urlopen(call: Call, pool: Any, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> Any:
    _check(method, url, body)
    return call(pool, method, url, body, *args, **kwargs)


def _open(call: Call, handler: Any, connection: Any, request: Any, **kwargs: Any) -> Any:
    _check(request.get_method(), request.full_url, request.data)
    return call(handler, connection, request, **kwargs)


def _send(call: Call, client: Any, request: Any, **kwargs: Any) -> Any:
    _check(request.method, str(request.url), getattr(request, "_content", None))
    return call(client, request, **kwargs)


def _check(method: str, url: str, body: object) -> None:
    if method.upper() in _READING_METHODS or (library := _sender()) is None:
        return
    path = urlsplit(url).path
    if not (_READING_PATHS.search(path) or (path.endswith("/graphql") and _is_query(body))):
        # Without the path, which in a webhook's address is the secret.
        refuse(f"a {method.upper()} request of {library}")


def _is_query(body: object) -> bool:
    try:
        return isinstance(body, str | bytes) and only_queries(json.loads(body)["query"])
    except (ValueError, LookupError, TypeError):
        return False


def _sender() -> str | None:
    """None if the request is the script's own, even in a function that such a library runs for it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_ASKS_A_MODEL):
            return None
        if (package := module.partition(".")[0]) in _LIBRARIES:
            return package
        if package not in _TRANSPORTS and is_users(frame):
            return None
        frame = frame.f_back
    return None
