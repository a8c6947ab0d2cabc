"""Turn experiment trackers off, whatever mode or address the script asks for."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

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
    "LIGHTNING_DISABLE_VERSION_CHECK": "1",
    # Otherwise from_pretrained asks the Hub to convert a model that has only .bin weights.
    "DISABLE_SAFETENSORS_CONVERSION": "true",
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
# They write files or are turned off here. They stay, since scripts call `accelerator.get_tracker(...)` on them.
_HARMLESS_IN_ACCELERATE = ("tensorboard", "wandb", "mlflow", "swanlab", "trackio")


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
        "accelerate.tracking:filter_trackers": _filter_accelerate,
        "transformers.integrations.integration_utils:get_reporting_integration_callbacks": lambda *_, **__: [],
        "transformers.training_args:TrainingArguments.__post_init__": _quieten_trainer,
    }
    for target, handler in handlers.items():
        intercept(target, Layer.SANDBOX, handler)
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


def _filter_accelerate(call: Call, *args: Any, **kwargs: Any) -> Any:
    # A tracker object has `log`. It is the script's own, and may do anything.
    return [item for item in call(*args, **kwargs) if hasattr(item, "log") or str(item) in _HARMLESS_IN_ACCELERATE]


def _quieten_trainer(call: Call, arguments: Any) -> None:
    call(arguments)
    arguments.report_to, arguments.push_to_hub = [], False
