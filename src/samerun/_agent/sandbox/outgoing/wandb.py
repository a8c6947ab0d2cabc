"""Weights & Biases: runs are disabled, a sweep is one local run, and its API can only read."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.sandbox.outgoing.requests import only_queries
from samerun._agent.sandbox.outgoing.unsent import refuse

# A helper program makes these requests, so Python's HTTP libraries never see them.
_SERVICE = "wandb.sdk.lib.service.service_connection:ServiceConnection"
_READING = ("auth_request", "download_file_request", "features_request")
# In the others, `min` is an exponent.
_PLAIN_DISTRIBUTIONS = ("uniform", "int_uniform", "q_uniform")


class _Sweeps:
    def __init__(self) -> None:
        self._defined: dict[str, Any] = {}
        self._chosen: dict[str, Any] = {}

    def define(self, call: Call, sweep: Any, *args: Any, **kwargs: Any) -> str:
        name = f"unsent{len(self._defined)}"
        self._defined[name] = sweep() if callable(sweep) else sweep
        return name

    def agent(
        self, call: Call, sweep_id: str, function: Callable[[], object] | None = None, *_: Any, **__: Any
    ) -> None:
        sweep = self._defined.get(sweep_id.rpartition("/")[2])
        if sweep is None or function is None:
            refuse("to take runs from a W&B sweep that the script does not itself define and give a function")
        self._chosen = _first_values(sweep.get("parameters", {}))
        try:
            function()
        finally:
            self._chosen = {}

    def init(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # An argument wins over the variable.
        run = call(*args, **{**kwargs, "mode": "disabled"})
        if self._chosen:
            run.config.update(self._chosen, allow_val_change=True)
        return run


def install() -> None:
    sweeps = _Sweeps()
    intercept("wandb.sdk.wandb_init:init", Layer.SANDBOX, sweeps.init)
    intercept("wandb.sdk.wandb_sweep:sweep", Layer.SANDBOX, sweeps.define)
    intercept("wandb.wandb_agent:agent", Layer.SANDBOX, sweeps.agent)
    for method in ("api_request", "api_request_async", "api_publish"):
        intercept(f"{_SERVICE}.{method}", Layer.SANDBOX, functools.partial(_request, method != "api_publish"))


def _first_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {}
    for name, choice in parameters.items():
        distribution = choice.get("distribution", "uniform")
        if "parameters" in choice:
            chosen[name] = _first_values(choice["parameters"])
        elif "value" in choice or "values" in choice:
            chosen[name] = choice["value"] if "value" in choice else choice["values"][0]
        elif "min" in choice and (distribution in _PLAIN_DISTRIBUTIONS or distribution.endswith("_values")):
            chosen[name] = choice["min"]
        else:
            refuse(f"to ask W&B for a value of {name!r}, which has no `value`, `values` or plain `min`")
    return chosen


def _request(is_awaited: bool, call: Call, connection: Any, api_request: Any, *args: Any, **kwargs: Any) -> Any:
    kind = api_request.WhichOneof("request") or ""
    is_query = kind == "graphql_request" and only_queries(api_request.graphql_request.query)
    if is_query or kind in _READING or kind.startswith("read_"):
        return call(connection, api_request, *args, **kwargs)
    return refuse(f"a change through W&B's API ({kind})") if is_awaited else None
