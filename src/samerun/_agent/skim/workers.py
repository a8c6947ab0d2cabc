"""Rests a loader's workers while batches are repeated, so that they can go on from a later place in the sampler."""

import contextlib
from collections.abc import Iterator
from typing import Any


def batches_ahead(loader: Any) -> int:
    return int(loader.num_workers * (loader.prefetch_factor or 0))


def are_busy(iterator: Any) -> bool:
    return bool(getattr(iterator, "_task_info", None))


@contextlib.contextmanager
def given_no_more(iterator: Any) -> Iterator[None]:
    iterator._try_put_index = lambda: None
    try:
        yield
    finally:
        del iterator._try_put_index


def resume(iterator: Any) -> None:
    if iterator._num_workers:
        for _ in range(iterator._prefetch_factor * iterator._num_workers - len(iterator._task_info)):
            iterator._try_put_index()
