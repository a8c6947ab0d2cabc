"""Refuse each HTTP request that is not known to only read, and e-mail.

The other modules here answer a tracker's or hub's usual calls before they get so far, so that the script can go on.
"""

import json
import os
import re
import sys
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.sandbox import trust
from samerun._agent.sandbox.outgoing.unsent import Refused, refuse
from samerun._agent.user_code import is_users

_LIBRARIES = {
    *("aim", "clearml", "comet_ml", "huggingface_hub", "lightning_sdk", "litlogger", "litmodels", "mlflow"),
    *("neptune", "neptune_scale", "swanlab", "trackio", "wandb"),
}
# Their POST may delete, also on this machine.
_STORES = {"adlfs", "aiobotocore", "azure", "botocore", "fsspec", "gcsfs", "google", "minio", "s3fs"}
# By name, since outside site-packages they would count as the script's own code.
_TRANSPORTS = ("aiohttp", "httpx", "httpx2", "requests", "urllib3")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# Questions that are asked with POST.
_READING_PATHS = re.compile(r"/paths-info(/|$)|/validate-yaml$|/v1/auth/login$")
_ASKS_A_MODEL_OR_FOR_A_TOKEN = re.compile(
    r"/(completions|embeddings|generate|v1/messages|v1/responses|token)$|:(generateContent|predict)$"
)
_ASKS_AWS_FOR_A_ROLE = re.compile(r"\bAction=(AssumeRole|GetCallerIdentity)")
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
_ASKS_A_MODEL = "huggingface_hub.inference"
_GRAPHQL_TEXT = re.compile(r'"""(?:\\"""|.)*?"""|"(?:\\.|[^"\\])*"|#[^\n]*', re.DOTALL)


def install() -> None:
    intercept("urllib3.connectionpool:HTTPConnectionPool.urlopen", Layer.SANDBOX, _urlopen)
    intercept("urllib.request:AbstractHTTPHandler.do_open", Layer.SANDBOX, _open)
    for client in ("httpx:Client", "httpx:AsyncClient", "httpx2:Client", "httpx2:AsyncClient"):
        intercept(f"{client}.send", Layer.SANDBOX, _send)
    intercept("aiohttp.client:ClientSession._request", Layer.SANDBOX, _request)
    intercept("smtplib:SMTP.sendmail", Layer.SANDBOX, _mail)


def only_queries(graphql: str) -> bool:
    return not re.search(r"(^|})[\s,]*mutation\b", _GRAPHQL_TEXT.sub(" ", graphql))


def _urlopen(call: Call, pool: Any, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> Any:
    # The address is whole only on its way to a proxy.
    _check(method, url, body, pool.host)
    return call(pool, method, url, body, *args, **kwargs)


def _open(call: Call, handler: Any, connection: Any, request: Any, **kwargs: Any) -> Any:
    _check(request.get_method(), request.full_url, request.data)
    return call(handler, connection, request, **kwargs)


def _send(call: Call, client: Any, request: Any, **kwargs: Any) -> Any:
    _check(request.method, str(request.url), getattr(request, "_content", None))
    return call(client, request, **kwargs)


def _request(call: Call, session: Any, method: str, url: object, **kwargs: Any) -> Any:
    body = json.dumps(kwargs["json"], default=str) if kwargs.get("json") else kwargs.get("data")
    _check(method, str(url), body, getattr(session._base_url, "host", ""))
    return call(session, method, url, **kwargs)


def _mail(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if "smtplib" not in trust.trusted(os.environ):
        raise Refused(trust.remote_refusal("an e-mail", "smtplib"))
    return call(*args, **kwargs)


def _check(method: str, url: str, body: object, known_host: str = "") -> None:
    """A refusal leaves out the path, which in a webhook's address is the secret."""
    method, address = method.upper(), urlsplit(url)
    path, host = address.path, address.hostname or known_host
    if method in _READING_METHODS or _READING_PATHS.search(path) or (path.endswith("/graphql") and _is_query(body)):
        return
    if (sender := _sender()) in _LIBRARIES:
        refuse(f"a {method} request of {sender}")
    if (
        sender != _ASKS_A_MODEL
        and host not in trust.trusted(os.environ)
        and not _asks(method, host, path, body, sender)
    ):
        raise Refused(trust.remote_refusal(f"a {method} request to {host}", host))


def _asks(method: str, host: str, path: str, body: object, sender: str | None) -> bool:
    if method != "POST":
        # A cloud machine's own credentials.
        return path == "/latest/api/token"
    if sender in _STORES:
        form = body[:200].decode("latin-1") if isinstance(body, bytes) else body[:200] if isinstance(body, str) else ""
        return path.endswith("/token") or (path in ("", "/") and bool(_ASKS_AWS_FOR_A_ROLE.match(form)))
    # A server beside the script, such as one that samples from the model, is part of the run.
    return bool(_ASKS_A_MODEL_OR_FOR_A_TOKEN.search(path) or _THIS_MACHINE.fullmatch(host))


def _is_query(body: object) -> bool:
    try:
        return isinstance(body, str | bytes) and only_queries(json.loads(body)["query"])
    except (ValueError, LookupError, TypeError):
        return False


def _sender() -> str | None:
    """The library, store or model client that sends. None for the script itself, even where a library calls it."""
    frame: FrameType | None = sys._getframe(1)
    store = None
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_ASKS_A_MODEL):
            return _ASKS_A_MODEL
        if (package := module.partition(".")[0]) in _LIBRARIES:
            return package
        store = package if package in _STORES else store
        if package not in _TRANSPORTS and is_users(frame):
            break
        frame = frame.f_back
    return store
