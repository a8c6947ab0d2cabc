"""Turn experiment trackers off, whatever mode or address the script asks for."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

from samerun._agent import frameworks
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.sandbox.outgoing.unsent import Unsent

VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    **{name: value for framework in frameworks.ALL for name, value in framework.offline_variables.items()},
}
# An argument wins over a variable in each of these.
_FORCED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "swanlab:init": {"mode": "disabled"},
    "neptune:Run.__init__": {"mode": "debug", "with_id": None},
    "comet_ml:Experiment.__init__": {"disabled": True},
}
_LOGINS = ("wandb.sdk.wandb_login:login", "swanlab:login", "comet_ml:login")
_TRACKIO_ADDRESSES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
_TRACKIO_UPLOADS = ("trackio.alerts:send_webhook", "trackio.deploy:sync", "trackio.deploy:freeze")
_MLFLOW_ADDRESSES = (
    "mlflow.tracking._tracking_service.utils:get_tracking_uri",
    "mlflow.tracking._tracking_service.utils:_resolve_tracking_uri",
    "mlflow.tracking._model_registry.utils:_resolve_registry_uri",
)


def install(folder: Path) -> None:
    os.environ.update(VARIABLES)
    handlers: dict[str, Handler] = {
        **{target: functools.partial(_force, forced) for target, forced in _FORCED_ARGUMENTS.items()},
        **dict.fromkeys(_LOGINS, _answer(True)),
        **dict.fromkeys(_MLFLOW_ADDRESSES, _answer((folder / "mlruns").as_uri())),
        "clearml:Task.set_offline": lambda call, task, *args, **kwargs: call(task, True),
        # ClearML makes this request even when it is offline.
        "clearml.utilities.check_updates:CheckPackageUpdates.check_new_package_available": _answer(None),
        "comet_ml:start": _start_comet,
        "trackio:init": _start_trackio,
        **dict.fromkeys(_TRACKIO_UPLOADS, _answer(None)),
        # It has no offline mode.
        "litlogger.experiment:Experiment.__init__": lambda call, self, *_, **__: setattr(self, "__class__", Unsent),
    }
    for target, handler in handlers.items():
        intercept(target, Layer.SANDBOX, handler)
    for framework in frameworks.ALL:
        framework.keep_offline()
    # A warm interpreter read the variable before it was set.
    when_imported("huggingface_hub.constants", lambda module: vars(module).update(HF_HUB_DISABLE_TELEMETRY=True))


def _answer(result: object) -> Handler:
    return lambda call, *args, **kwargs: result


def _force(forced: dict[str, Any], call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, **forced})


def _start_comet(call: Call, *args: Any, **kwargs: Any) -> Any:
    import comet_ml  # type: ignore[import-not-found,unused-ignore]

    return comet_ml.Experiment(api_key="disabled")


def _start_trackio(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """With no address, it logs to a local file."""
    given = inspect.signature(call).bind(*args, **kwargs).arguments
    for name in _TRACKIO_ADDRESSES:
        given.pop(name, None)
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
    return call(**given)
