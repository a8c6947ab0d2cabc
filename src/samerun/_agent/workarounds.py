"""Two changes to PyTorch without which a checked run would take minutes longer, or never end."""

import sys
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept, together
from samerun._core.jobs import Job

_C10D = "torch.distributed.distributed_c10d"
_destroyed: list[Any] = []


def _compile(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Compiling costs minutes, and hides the draws and modules inside."""
    # Unlike turning the compiler off, this keeps its wrapper, and so the names in checkpoints.
    if set_stance := getattr(sys.modules["torch"].compiler, "set_stance", None):
        set_stance("force_eager")
    return call(*args, **kwargs)


def _destroy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps the groups alive, or a DDP model might hold the last reference to one.

    Freeing that model would join gloo's threads while it holds the GIL, which one of them may still need to let go of
    its last tensor. That deadlock is likely on a machine with more ranks than cores.
    """
    _destroyed.extend(sys.modules[_C10D]._world.pg_map)
    return call(*args, **kwargs)


def _form(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    # An old group would keep its store, and so its port.
    _destroyed.clear()
    return call(*args, **kwargs)


def install(job: Job) -> None:
    with together():
        if job.runs_eagerly:
            intercept("torch:compile", Layer.SANDBOX, _compile)
        if job.keeps_process_groups:
            intercept(f"{_C10D}:destroy_process_group", Layer.SANDBOX, _destroy)
            intercept(f"{_C10D}:init_process_group", Layer.SANDBOX, _form)
