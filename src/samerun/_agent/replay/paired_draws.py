"""Gives each sample the same noise on both sides. A draw is known by its module and its order there, not its line."""

import collections
import json
import threading
from collections.abc import Callable, Hashable, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import batches, draws, generators, steps
from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.draws import Draw, drawn_shape, dropout_rate, recurrent_rate_place
from samerun._agent.loop.signals import position, thread
from samerun._agent.loop.steps import in_backward
from samerun._agent.noise import keyed_draws
from samerun._agent.noise.keyed_draws import CannotKey
from samerun._agent.replay import current_samples, facts, modules, pipeline_settings, seeding, stage
from samerun._agent.replay.current_samples import OneSample, making
from samerun._agent.skim.session import is_near
from samerun._agent.user_code import Stack, user_stack
from samerun._core.replay import DrawSite, Frame, Pairing
from samerun._tensors import keyed, sample_axis
from samerun._tensors.access import is_lazy
from samerun._tensors.keyed import mix


class Keys:
    """A key for each draw of a batch, found again when activation checkpointing repeats the draw."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._step = -1
        self._batch: Hashable = None
        self._counts: collections.Counter[str] = collections.Counter()
        self._sites: dict[int, str] = {}
        self._repeats: dict[int, tuple[int, Sequence[int], int]] = {}

    def next(self, step: int, batch: Hashable, site: str, samples: Sequence[int]) -> tuple[int, Sequence[int], int]:
        """The key, the samples, and how often this site has drawn before for this batch."""
        # Checkpointing rewinds the CPU's generator, so a repeat draws the same bookmark.
        bookmark = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        if in_backward():
            if bookmark not in self._repeats:
                raise CannotKey
            return self._repeats[bookmark]
        if step != self._step:
            self._repeats.clear()
        if (step, batch) != (self._step, self._batch):
            self._step, self._batch = step, batch
            self._counts.clear()
            self._sites.clear()
        # A script rewinds it too, to give two passes over a batch the same masks.
        if self._sites.get(bookmark) == site:
            return self._repeats[bookmark]
        self._sites[bookmark] = site
        earlier = self._counts[site]
        self._counts[site] += 1
        self._repeats[bookmark] = keyed.mix(self._seed, step, site), samples, earlier
        return self._repeats[bookmark]


_SAMPLERS = (
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
    *frameworks.every(lambda one: one.loading_modules),
)
_MOST_SHAPES = 12
# With one key for all of a place's draws, a loop that draws until it gets something else would never end.
_ALIKE_IN_A_ROW = 1024


class _InHand:
    """For the batch that a thread is at."""

    def __init__(self) -> None:
        self.keys = Keys(seed=0)
        self.batch: Hashable = None
        self.samples = 0
        # The lines that have drawn, in order, under each name.
        self.lines: dict[str, list[Hashable]] = {}
        self.calls: collections.Counter[str] = collections.Counter()
        # Where a loop over its rows is.
        self.row: OneSample | None = None
        self.is_turned = False


class _Hands(threading.local):
    # Of the thread that last called a model with gradients. Shared, unlike `own`.
    forwarding: _InHand

    def __init__(self) -> None:
        self.own = _InHand()


_hands = _Hands()
_Hands.forwarding = _hands.own
_last_turn: dict[str, int] = {}
# With no loader: the lines that chose rows before the first forward pass, and how often for each batch.
_choosers: set[Hashable] = set()
_chosen: collections.Counter[tuple[int, Hashable]] = collections.Counter()
_forwarded = -1
# The state that the default generator should be in, unless something drew from it unseen.
_expected: list[tuple[Any, int]] = []


def _hand() -> _InHand:
    """On a GPU, checkpointing repeats the draws of a forward pass in the thread that runs backward."""
    return _Hands.forwarding if in_backward() else _hands.own


def _seeded(draw: Draw, key: int) -> Any:
    """The draw as it is, from a generator that nothing else has touched."""
    return keyed_draws.salted(draw, key) if draw.library == "torch" else keyed_draws.shared_numbers(draw, key)


def _for_one_sample(draw: Draw, sample: OneSample, alike: bool = False) -> Any:
    earlier = sample.drawn[draw.name]
    sample.drawn[draw.name] += 1
    return _seeded(draw, mix(sample.id, draw.name, earlier // _ALIKE_IN_A_ROW if alike else earlier))


def _in_a_fetch(draw: Draw, proceed: Callable[[], Any]) -> Any:
    notes = thread.fetch.notes
    drawn = notes.setdefault("drawn", {})
    if (described := seeding.arguments_of(draw)) not in drawn and len(drawn) < _MOST_SHAPES:
        drawn[described] = stage.here()
    if notes.get("making") is None:
        return proceed()
    # A stream may draw for the samples that it leaves to other ranks too.
    return _for_one_sample(draw, notes["making"], alike="census" in notes)


def _note_fetched(batch: Batch) -> None:
    for key, (arguments, at) in batch.notes.get("facts", {}).items():
        _note_draw(key, arguments, at)
    for described, frame in batch.notes.get("drawn", {}).items():
        stage.note(stage.report.neutralised, "augmentation (keyed by sample)")
        facts.note(f"augmentation {described}", True, lambda frame=frame: frame)  # type: ignore[misc]


def _site(draw: Draw, stack: Stack, batch: Hashable, ids: list[int]) -> str:
    if _hand().batch != (now := (current_samples.occasion(), batch)) and not steps.in_backward():
        _count_calls()
        _hand().batch, _hand().samples, _hand().row = now, len(ids), None
        _hand().is_turned = False
        _hand().lines.clear()
    # An evaluation that only one rank makes must not move the order of the draws that train.
    caller = "" if torch.is_grad_enabled() or thread.module_depth or not stack else f" in {stack[0].function}"
    name = "dropout" if draw.kind == "dropout" else draw.name
    base = f"{modules.innermost()}:{name}{'' if torch.is_grad_enabled() else ' without gradients'}{caller}"
    if draw.kind == "dropout":
        return base
    lines, line = _hand().lines.setdefault(base, []), (stack[:1], draw.caller.f_code, draw.caller.f_lasti)
    if line not in lines:
        lines.append(line)
    return f"{base} {lines.index(line) + 1}"


def _count_calls() -> None:
    for site, count in _hand().calls.items():
        calls = stage.report.draws[site].calls
        if (_hand().samples, count) not in calls and len(calls) < _MOST_SHAPES:
            calls.append((_hand().samples, count))
    _hand().calls.clear()


def _note(site: str, draw: Draw, samples: int, axis: int | None, shape: tuple[int, ...]) -> None:
    if not stage.in_range() or steps.in_backward():
        return
    if (known := stage.report.draws.get(site)) is None:
        known = stage.report.draws[site] = DrawSite(draw.kind, bool(thread.module_depth), torch.is_grad_enabled())
    known.turns += _last_turn.get(site) != stage.turn()
    _last_turn[site] = stage.turn()
    _hand().calls[site] += 1
    described = [samples, -1 if axis is None else axis, *shape]
    if _hand().calls[site] == 1 and described not in known.shapes and len(known.shapes) < _MOST_SHAPES:
        known.shapes.append(described)


def _with_rate(draw: Draw, rate: float) -> Draw:
    if draw.name == "scaled_dot_product_attention":
        place, name = 4, "dropout_p"
    else:
        place, name = (1, "p") if "dropout" in draw.name else (recurrent_rate_place(draw), "dropout")
    if place < len(draw.args):
        draw.args = (*draw.args[:place], rate, *draw.args[place + 1 :])
    else:
        draw.kwargs = {**draw.kwargs, name: rate}
    return draw


def _dropout(draw: Draw) -> Any:
    batch, ids = current_samples.current_batch()
    base = _site(draw, (), batch, ids)
    key, samples, earlier = _hand().keys.next(current_samples.occasion(), batch, base, ids)
    site, given = f"{base} {earlier + 1}", draw.args[0] if draw.args else next(iter(draw.kwargs.values()))
    rate = facts.note(f"dropout {site}", dropout_rate(draw), modules.place_of_innermost)
    # Attention and recurrent layers drop as `dropout` does. Of a kind that cannot be keyed, nothing else would show.
    facts.note(
        f"kind of dropout {site}", draw.name if "dropout" in draw.name else "dropout", modules.place_of_innermost
    )
    is_attention, shape = "attention" in draw.name, () if given.is_nested else tuple(given.shape)
    pairing = "flat" if stage.told.flat_noise else stage.told.pairings.get(site)
    hint = 0 if is_attention else pairing if isinstance(pairing, int) else None
    axis = sample_axis.guess(shape, len(samples), hint) if samples else None
    _note(site, draw, len(samples), axis, shape)
    # Where no gradient would show it, a dropout that only this side has stays on, and shows in what is reported.
    is_extra = torch.is_grad_enabled() and facts.lead_lacks(f"dropout {site}")
    if pairing != "flat" and rate and not is_extra:
        if axis is None or pairing == "shared":
            samples, hint = [0], None
        try:
            result = _keyed_dropout(_with_rate(draw, rate), given, mix(key, earlier), samples, hint)
            stage.note(stage.report.neutralised, "dropout (on, keyed by sample)")
            return result
        except CannotKey:
            pass
    stage.note(stage.report.neutralised, "dropout (its rate compared, then off)")
    return _with_rate(draw, 0.0).run()


def _keyed_dropout(draw: Draw, given: Tensor, key: int, samples: Any, hint: int | None) -> Tensor:
    # A lazy device would compile each key into a graph of its own.
    if not is_lazy(given):
        return keyed_draws.keyed_dropout(draw, key, samples, hint)
    if draw.name != "dropout" or (axis := sample_axis.guess(given.shape, len(samples), hint)) is None:
        raise CannotKey
    ones, ids = torch.ones(given.shape, device="cpu"), torch.tensor(samples, device="cpu")
    mask = keyed.dropout(ones, dropout_rate(draw), key, ids, axis=axis).to(given)
    return given.mul_(mask) if draw.argument(3, "inplace", False) else given * mask


def _numbers(draw: Draw, stack: Stack, proceed: Callable[[], Any]) -> Any:
    batch, ids = current_samples.current_batch()
    site = _site(draw, stack, batch, ids)
    if not thread.module_depth:
        pipeline_settings.note_drawer(draw.caller)
    key, samples, earlier = _hand().keys.next(current_samples.occasion(), batch, site, ids)
    if _chooses_rows(draw):
        key, samples, earlier = _for_chosen_rows(site, stack)
    pairing: Pairing | None = stage.told.pairings.get(site)
    if pairing == "in rows" and (sample := _hand().row) is not None:
        return _for_one_sample(draw, sample)
    _note_draw(f"draw {site}", seeding.arguments_of(draw), stage.here(stack))
    if draw.kind == "permutation":
        result = (_turned if _pairs_rows(draw, len(samples)) else _shared)(draw, mix(key, earlier))
        _note(site, draw, len(samples), None, drawn_shape(draw, result))
        return result
    if draw.caller.f_globals.get("__name__") == "torch.nn.init":
        # A lazy layer's first weights.
        return _shared(draw, mix(key, earlier))
    result = proceed()
    shape = drawn_shape(draw, result)
    axis = sample_axis.guess(shape, len(samples), pairing if isinstance(pairing, int) else None) if samples else None
    _note(site, draw, len(samples), axis, shape)
    if pairing == "own":
        return result
    if pairing == "flat" or (stage.told.flat_noise and not _chooses_rows(draw)):
        stage.note(stage.report.neutralised, "noise (its arguments compared, then one number for all)")
        return keyed_draws.shared_numbers(draw, mix(key, earlier // _ALIKE_IN_A_ROW), flat=True)
    if pairing == "shared" or not samples or (axis is None and pairing != "rows"):
        stage.note(stage.report.neutralised, "draws for a whole batch (made equal)")
        return _shared(draw, mix(key, earlier))
    stage.note(stage.report.neutralised, "noise (keyed by sample)")
    if pairing == "rows":
        rounds, row = divmod(earlier, len(samples))
        _hand().row = sample = OneSample(mix(key, samples[row], rounds))
        return _shared(draw, sample.id)
    try:
        return keyed_draws.keyed_numbers(draw, result, mix(key, earlier), samples, axis)
    except CannotKey:
        _doubt(f"`{draw.name}`{_at(stack)}")
        return _seeded(draw, mix(key, earlier, *samples))


def _note_draw(key: str, arguments: str, at: Frame | None) -> None:
    """When another thread draws is chance, so its facts wait for their batch's turn."""
    if current_samples.reads_ahead() and (notes := current_samples.being_made()) is not None:
        notes.setdefault("facts", {})[key] = arguments, at
    else:
        facts.note(key, arguments, lambda: at)


def _pairs_rows(draw: Draw, samples: int) -> bool:
    if not stage.told.paired or draw.name not in ("randperm", "permutation", "shuffle") or not draw.args:
        return False
    return samples == (len(draw.args[0]) if isinstance(draw.args[0], Sized) else draw.args[0])


def _turned(draw: Draw, key: int) -> Any:
    """One of the permutations that it might have drawn, and the same pairs in a batch of any size."""
    if _hand().is_turned:
        stage.give_up(
            "a batch's rows are permuted more than once, which cannot be done alike in batches of other sizes"
        )
    given, _hand().is_turned = draw.args[0], True
    turn = [*range(1, len(given) if isinstance(given, Sized) else given), 0]
    if draw.name == "randperm":
        return draw.run().copy_(torch.tensor(turn))
    if draw.name == "permutation":
        return np.asarray(given)[turn] if isinstance(given, Sized) else np.array(turn)
    given[:] = [*given[1:], given[0]] if isinstance(given, list) else given[turn]
    return None


def _shared(draw: Draw, key: int) -> Any:
    try:
        return keyed_draws.shared_numbers(draw, key)
    except CannotKey:
        return _seeded(draw, key)


def _chooses_rows(draw: Draw) -> bool:
    return (
        draw.kind == "choice"
        and current_samples.has_no_loader()
        and not thread.module_depth
        and torch.is_grad_enabled()
    )


def _for_chosen_rows(site: str, stack: Stack) -> tuple[int, list[int], int]:
    """A line that fetched the first batch, and draws after a forward pass, is fetching the next one ahead."""
    number, line = feed().loose_batches, stack[:1]
    if _forwarded < 0:
        _choosers.add(line)
    elif _forwarded == number and line in _choosers and _chosen[number, line]:
        number += 1
    earlier = _chosen[number, line]
    _chosen[number, line] += 1
    ids = current_samples.loose_ids(number)
    is_shared = stage.told.pairings.get(site) in ("shared", "flat")
    return mix(site, stage.turn() if is_shared else 0), ids, earlier


def _key(draw: Draw, proceed: Callable[[], Any]) -> Any:
    if thread.fetch is not None:
        return _in_a_fetch(draw, proceed)
    caller = draw.caller.f_globals.get("__name__")
    if draw.is_loaders_seed or caller in _SAMPLERS or not is_near():
        return proceed()
    if _is_a_bystander():
        return proceed()
    _check_generator()
    stack = () if draw.kind == "dropout" else user_stack()
    try:
        if draw.kind == "dropout":
            return _dropout(draw)
        if making.collated is not None and not stage.told.flat_noise:
            facts.note(f"augmentation {seeding.arguments_of(draw)}", True)
            return _for_one_sample(draw, making.collated)
        if _is_setup(draw, stack) or (draw.kind == "permutation" and _orders_the_data(draw)):
            seeding.note(draw)
            return proceed()
        return _numbers(draw, stack, proceed)
    except CannotKey:
        _doubt(f"`{draw.name}`{_at(stack)}")
        return proceed()
    finally:
        _expected[:] = [(generator, generators.state_digest(generator)) for generator, _ in _expected]


def _is_a_bystander() -> bool:
    """A thread that reads samples or writes logs, and is at no batch that was dealt."""
    is_other = feed().trainer not in (None, threading.current_thread())
    return is_other and not (thread.module_depth or in_backward() or current_samples.being_made())


def _is_setup(draw: Draw, stack: Stack) -> bool:
    if position().backwards or thread.module_depth or making.collating is not None:
        return False
    if draw.caller.f_globals.get("__name__") == "torch.nn.init":
        return True
    place = json.dumps([(Path(frame.file).name, frame.line, frame.column) for frame in stack])
    if seeding.in_setup() and draw.kind != "permutation" and place in stage.told.early_draws:
        seeding.end_setup()
    return seeding.in_setup()


def _orders_the_data(draw: Draw) -> bool:
    """With a generator of its own, the script has arranged its ranks' orders itself."""
    is_own = draw.kwargs.get("generator") is not None if draw.library == "torch" else not _is_default(draw)
    return is_own and not thread.module_depth and current_samples.has_no_loader()


def _is_default(draw: Draw) -> bool:
    return generators.stream_of(draw.own_generator, explicit=False) is not None


def _at(stack: Stack) -> str:
    return f" at {Path(stack[0].file).name}:{stack[0].line}" if stack else ""


def _doubt(what: str) -> None:
    stage.note(
        stage.report.doubts, f"the noise of {what} cannot be made equal on both sides; turn it off for the check"
    )


def _check_generator() -> None:
    if any(generators.state_digest(generator) != state for generator, state in _expected):
        _doubt("an operator inside the model (such as an extension's, or a loaded TorchScript model's)")


def _forward(forward: steps.Forward) -> None:
    global _forwarded
    if forward.with_gradients:
        _forwarded, _Hands.forwarding = feed().loose_batches, _hands.own
    generator = generators.torch_generator(None, next(forward.module.parameters()).device)
    _expected[:] = [(generator, generators.state_digest(generator))] if forward.with_gradients else []


def _forward_ended(forward: steps.Forward, output: Any) -> None:
    _check_generator()
    _expected.clear()


def install() -> None:
    modules.install()
    draws.handle(Layer.REPLAY, _key)
    steps.forward_begins.connect(_forward)
    steps.forward_ended.connect(_forward_ended)
    steps.stepped.connect(lambda optimizer: _count_calls())
    batches.trained.connect(_note_fetched)
