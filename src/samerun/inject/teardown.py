"""Keeps a finished script from deadlocking while it frees its process group.

After `destroy_process_group`, a DDP model may hold the last reference to a gloo group. Freeing the model then joins
gloo's threads while it holds the GIL, which one of them may still need to let go of its last tensor. That is likely
on a machine with more ranks than cores.
"""

import sys
from collections.abc import Mapping
from typing import Any

from samerun.inject.intercept import Call, Layer, intercept, together

_C10D = "torch.distributed.distributed_c10d"
_destroyed: list[Any] = []


def _destroy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    _destroyed.extend(sys.modules[_C10D]._world.pg_map)
    return call(*args, **kwargs)


def _form(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    # An old group would keep its store, and so its port.
    _destroyed.clear()
    return call(*args, **kwargs)


def install(options: Mapping[str, Any]) -> None:
    with together():
        intercept(f"{_C10D}:destroy_process_group", Layer.SANDBOX, _destroy)
        intercept(f"{_C10D}:init_process_group", Layer.SANDBOX, _form)
