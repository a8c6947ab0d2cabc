"""The current step and samples, and the key of each draw made for them.

A draw's key is made of the step, its site and how often that site has drawn in this block. Activation
checkpointing runs draws again, and the only thing it rewinds for them is PyTorch's generators. So each draw
leaves a bookmark in the CPU generator, in the high half of its seed, which has no effect on the numbers. A draw
that finds an old bookmark is a repeat, and gets the key that it had the first time.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samerun._core.errors import SamerunError
from samerun._tensors.hashing import mix
from samerun.invariant import streams

Site = tuple[int, str]


@dataclass
class _Block:
    key: int
    samples: Tensor
    is_open: bool = True
    on_device: dict[torch.device, Tensor] = field(default_factory=dict)
    counts: Counter[Site] = field(default_factory=Counter)
    # From the bookmark that a draw found, to its key and the bookmark that it left.
    draws: dict[tuple[int, Site], tuple[int, int]] = field(default_factory=dict)


class _Current:
    # A block stays here after it ends, for a backward pass that comes later. It is not per thread, since
    # autograd has threads of its own.
    block: _Block | None = None


_current = _Current()
_bookmarks = itertools.count()
_NO_MODULE = torch.zeros((), dtype=torch.int64, device="cpu")
_OUTSIDE = "keyed noise needs to know its samples: draw it inside `for batch in step` or `with invariant.at(step, ids)`"


@contextlib.contextmanager
def at(step: int, samples: Tensor | Sequence[int]) -> Iterator[None]:
    """Say which optimizer step this is, and which samples the batch holds, by an integer id for each.

    Inside, the host's global generators depend on the step alone, so that a draw which the whole global batch
    must share, such as a layer to drop, is the same in every process and micro-batch.
    """
    ids = torch.as_tensor(samples)
    if ids.ndim != 1 or (ids.numel() and ids.dtype not in (torch.int64, torch.int32)):
        raise SamerunError(f"`at` needs one integer id per sample, not {ids.dtype} of shape {tuple(ids.shape)}")
    block = _Block(mix(streams.stream("noise"), step), ids.long())
    outer, _current.block = _current.block, block
    with streams.borrowed_host():
        streams.seed_host(mix(streams.stream("shared"), step))
        _leave_bookmark(_new_bookmark())
        try:
            yield
        finally:
            block.is_open = False
            if outer is not None and outer.is_open:
                _current.block = outer


def next_draw(name: str, device: torch.device | str | None, module: Tensor = _NO_MODULE) -> Tensor:
    """The current samples' ids, made unique to this draw.

    The key travels in a tensor because a Python number that changes would recompile the graph at each step.
    """
    block = _current.block
    if block is None:
        raise SamerunError(_OUTSIDE)
    if torch.compiler.is_compiling():
        # The compiler merges calls with equal arguments, and never takes two empty tensors for equal.
        key: Tensor = torch.ops.samerun.next_key(module, name, torch.empty(0, device="cpu"))
        return block.samples.to(device) ^ key
    device = torch.get_default_device() if device is None else torch.device(device)
    if device not in block.on_device:
        block.on_device[device] = block.samples.to(device)
    return block.on_device[device] ^ _next_key((int(module), name))


def _next_key(site: Site) -> int:
    block = _current.block
    assert block is not None
    place = (torch.default_generator.initial_seed() >> 32, site)
    if place not in block.draws:
        if torch._C._current_graph_task_id() != -1:
            raise SamerunError(
                "a checkpointed layer cannot find the noise of its forward pass: "
                "keep preserve_rng_state=True, and call backward() before the next batch starts"
            )
        if not block.is_open:
            raise SamerunError(_OUTSIDE)
        block.draws[place] = (mix(block.key, *site, block.counts[site]), _new_bookmark())
        block.counts[site] += 1
    key, bookmark = block.draws[place]
    _leave_bookmark(bookmark)
    return key


def _new_bookmark() -> int:
    return next(_bookmarks) % (2**31 - 1) + 1


def _leave_bookmark(bookmark: int) -> None:
    # The state starts with the seed. Setting that through `manual_seed` would restart the stream.
    state = torch.default_generator.get_state()
    state[:8].view(torch.int64).fill_(bookmark << 32 | torch.default_generator.initial_seed() & 0xFFFFFFFF)
    torch.default_generator.set_state(state)


# The tag makes a compiled checkpoint save and restore the CPU generator around the call.
_library = torch.library.Library("samerun", "FRAGMENT")
_library.define("next_key(Tensor module, str name, Tensor unique) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_library.impl("next_key", lambda module, name, _: module.new_tensor(_next_key((int(module), name))), "CPU")
_library.impl("next_key", lambda module, name, _: torch.empty_like(module), "Meta")
