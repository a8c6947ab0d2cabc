"""Turn a recipe that worked on one setup into the numbers for this one."""

import math
from dataclasses import dataclass
from typing import Literal

from samerun._core.errors import SamerunError
from samerun.invariant.replicas import Replicas
from samerun.invariant.sampler import require_counts, steps_per_epoch

_EXPONENTS = {"linear": 1.0, "sqrt": 0.5}


@dataclass(frozen=True)
class Plan:
    """`micro_batch` is the most that a process sees at once. Steps are optimizer steps."""

    global_batch: int
    accumulation: int
    micro_batch: int
    learning_rate: float
    epochs: int
    steps_per_epoch: int
    total_steps: int
    warmup_steps: int


def plan(
    *,
    samples: int,
    global_batch: int,
    learning_rate: float,
    epochs: int,
    warmup_share: float = 0.0,
    device_batch: int | None = None,
    scaling: Literal["linear", "sqrt"] | None = None,
    drop_last: bool = False,
    processes: int | None = None,
) -> Plan:
    """Fit the reference's recipe to `processes` (by default, this job's) that each hold `device_batch` samples.

    Without `scaling`, the global batch is kept, by accumulation if need be, and so is the result. With it, every
    device is filled and the learning rate follows the batch by that rule, which trains another model.
    """
    processes = Replicas.of(None).size if processes is None else processes
    device_batch = global_batch if device_batch is None else device_batch
    require_counts(
        samples=samples, global_batch=global_batch, epochs=epochs, device_batch=device_batch, processes=processes
    )
    if not 0 <= warmup_share <= 1:
        raise SamerunError(f"warmup_share is a share of the run, from 0 to 1, not {warmup_share}")
    if not 0 < learning_rate < math.inf:
        raise SamerunError(f"learning_rate must be a positive number, not {learning_rate}")
    if scaling is not None:
        if scaling not in _EXPONENTS:
            raise SamerunError(f"scaling must be 'linear', 'sqrt' or None, not {scaling!r}")
        learning_rate *= (device_batch * processes / global_batch) ** _EXPONENTS[scaling]
        global_batch = device_batch * processes
    if global_batch < processes:
        raise SamerunError(
            f"a global batch of {global_batch} leaves some of {processes} processes idle: "
            "use fewer, or name a scaling rule"
        )
    accumulation = math.ceil(global_batch / (processes * device_batch))
    per_epoch = steps_per_epoch(samples, global_batch, drop_last)
    return Plan(
        global_batch=global_batch,
        accumulation=accumulation,
        micro_batch=math.ceil(global_batch / (processes * accumulation)),
        learning_rate=learning_rate,
        epochs=epochs,
        steps_per_epoch=per_epoch,
        total_steps=epochs * per_epoch,
        warmup_steps=round(warmup_share * epochs * per_epoch),
    )
