"""Libraries that scripts use beside a framework, of each of which samerun knows a fact or two."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar

from samerun._agent.frameworks.base import Framework, selves
from samerun._agent.hooks.intercept import Layer, intercept


class Datasets(Framework):
    packages = ("datasets",)
    data_holders = ("datasets:Dataset", "datasets:IterableDataset", "datasets:DatasetDict")

    def keep_offline(self) -> None:
        # These read from the repository that they have just created.
        for owner in ("datasets.arrow_dataset:Dataset", "datasets.dataset_dict:DatasetDict"):
            intercept(f"{owner}.push_to_hub", Layer.SANDBOX, lambda *_, **__: None)


class DeepSpeed(Framework):
    packages = ("deepspeed",)
    wrappers: ClassVar = {"DeepSpeedEngine": "module"}

    def settings(self, frames: Sequence[FrameType], holders: Sequence[Any]) -> Mapping[str, Mapping[str, Any]]:
        """What the user wrote, under the plain values that it resolved, among which are its defaults."""
        for engine in selves(frames, "deepspeed.runtime.engine")[:1]:
            config = vars(engine._config)
            resolved = {name: value for name, value in config.items() if isinstance(value, int | float)}
            values = {**config["_param_dict"], **resolved}
            return {"DeepSpeed": {name: value for name, value in values.items() if name != "world_size"}}
        return {}


class Hydra(Framework):
    packages = ("hydra",)


class Ray(Framework):
    packages = ("ray",)
    reporting = ("ray.train:report",)
    # Ray kills its workers once this has run in them.
    ending_a_worker = ("ray.train.torch.config:_shutdown_torch",)


class TorchMetrics(Framework):
    packages = ("torchmetrics",)
    metrics = ("torchmetrics:Metric",)


class TorchVision(Framework):
    packages = ("torchvision",)


class WebDataset(Framework):
    packages = ("webdataset",)
    rebatching = ("webdataset.compat:WebLoader.__iter__",)

    def inner_loader(self, loader: Any) -> tuple[Any, bool]:
        return loader.pipeline[0] if len(loader.pipeline) > 1 else None, False
