"""A generator for each pretend GPU, apart from the CPU's, as on real hardware.

Most random functions take no generator, so a GPU's state is lent to the CPU's generator for the length of a draw.
"""

import contextlib
import hashlib
import secrets
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept

_CARRIED = "_samerun_gpu_states"
_SEED_BYTES = 8

_generators: dict[int, torch.Generator] = {}
# For GPUs whose generator is yet to be made.
_pending_seed: int | None = None
_lending = threading.RLock()
_lent_by: int | None = None


def install() -> None:
    switch.find_generator = _find
    if switch.on:
        _start()
    handlers: dict[str, Call] = {
        "manual_seed": _seed_current,
        "manual_seed_all": _seed_all,
        "seed": lambda call: _seed_current(lambda seed: call(), secrets.randbits(53)),
        "seed_all": lambda call: _seed_all(lambda seed: call(), secrets.randbits(53)),
        "set_rng_state": _set_state,
    }
    for name, handler in handlers.items():
        intercept(f"torch.cuda.random:{name}", Layer.STAND_IN, handler)


def _start() -> None:
    vars(torch.cuda)["default_generators"] = tuple(map(of, devices.indices_in_use()))
    intercept("torch.random:get_rng_state", Layer.STAND_IN, _carry_states)
    intercept("torch.random:set_rng_state", Layer.STAND_IN, _restore_states)
    intercept("torch.random:fork_rng", Layer.STAND_IN, _fork)


def of(gpu: int) -> torch.Generator:
    if gpu not in _generators:
        _generators[gpu] = torch._C.Generator()
        _reseed(_generators[gpu], secrets.randbits(53) if _pending_seed is None else _pending_seed)
    return _generators[gpu]


def named(device: Any = None) -> torch.Generator:
    gpu = devices.gpu_named(device)
    return of(devices.current() if gpu is None else gpu)


@contextlib.contextmanager
def drawing_on(gpu: int) -> Iterator[None]:
    global _lent_by
    with _lending:
        if _lent_by is not None:
            yield
            return
        cpu, own = torch.default_generator, of(gpu)
        kept = cpu.get_state()
        cpu.set_state(own.get_state())
        _lent_by = threading.get_ident()
        try:
            yield
        finally:
            _lent_by = None
            own.set_state(cpu.get_state())
            cpu.set_state(kept)


def _find(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Generator | None:
    if not switch.on or kwargs.get("generator") is not None:
        return None
    if _lent_by == threading.get_ident():
        return None
    gpu = devices.gpu_for(args, kwargs)
    has_tensor = any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values()))
    if gpu is None and kwargs.get("device") is None and not has_tensor:
        gpu = devices.default_gpu()
    return None if gpu is None else of(gpu)


def _reseed(generator: torch.Generator, seed: int) -> None:
    """One seed gives a GPU other numbers than the CPU, and all its 64 bits count."""
    raw = (seed % 2**64).to_bytes(_SEED_BYTES, sys.byteorder)
    state = generator.manual_seed(_scramble(raw)).get_state()
    # The state opens with the seed that `initial_seed` reports, which plays no part in drawing.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        state[:_SEED_BYTES] = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    generator.set_state(state)


def _scramble(raw: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(raw, digest_size=4).digest(), "little")


def _seed_all(call: Call, seed: int) -> None:
    global _pending_seed
    call(seed)
    _ask_if_own(int(seed))
    _pending_seed = int(seed)
    for generator in _generators.values():
        _reseed(generator, _pending_seed)


def _seed_current(call: Call, seed: int) -> None:
    if devices.selected is None:
        # Real CUDA would seed GPU 0. Assume that the script means whichever it goes on to use.
        _seed_all(call, seed)
    else:
        _reseed(of(devices.selected), int(seed))


def _ask_if_own(seed: int) -> None:
    """That seed does nothing on the CPU, so only the stand-in draws the noise that the real run would."""
    if _pending_seed not in (None, seed) and switch.caller_is_users():
        switch.ask("a seed for the GPU alone")


def _set_state(call: Call, new_state: torch.Tensor, device: Any = "cuda") -> None:
    generator = named(device)
    if new_state.numel() == generator.get_state().numel():
        generator.set_state(new_state)
    else:  # From a real GPU's checkpoint.
        _reseed(generator, _scramble(bytes(new_state.tolist())))


def _carry_states(call: Call) -> torch.Tensor:
    """A framework sees no GPU and saves only the CPU's state, so for it that state carries the GPUs' along."""
    state: torch.Tensor = call()
    if not switch.caller_is_told() and switch.module_of(switch.caller()) != "torch.random":
        setattr(state, _CARRIED, _states())
    return state


def _restore_states(call: Call, new_state: torch.Tensor) -> None:
    call(new_state)
    _set_states(getattr(new_state, _CARRIED, {}))


def _fork(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch forks the GPUs that are listed. A framework lists none, and the default is to count them."""
    listed = args[0] if args else kwargs.get("devices")
    enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
    every = not switch.caller_is_told() or (listed is None and kwargs.get("device_type") in (None, "cuda"))
    return _restoring(call(*args, **kwargs)) if enabled and every else call(*args, **kwargs)


@contextlib.contextmanager
def _restoring(fork: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    states = _states()
    try:
        with fork:
            yield
    finally:
        _set_states(states)


def _states() -> dict[int, torch.Tensor]:
    return {gpu: of(gpu).get_state() for gpu in devices.indices_in_use()}


def _set_states(states: dict[int, torch.Tensor]) -> None:
    for gpu, state in states.items():
        of(gpu).set_state(state)
