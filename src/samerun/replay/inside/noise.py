"""Neutralises noise: dropout is turned off, and any other draw gives each sample the same numbers on both sides."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun.inject.frames import user_stack
from samerun.inject.intercept import Layer
from samerun.invariant.keyed import mix
from samerun.loop import draws, generators, steps
from samerun.loop.draws import Draw, drawn_shape, recurrent_rate_place
from samerun.loop.signals import position, thread
from samerun.remedies import keying
from samerun.remedies.keying import CannotKey
from samerun.replay.exchange import NoisePlace
from samerun.replay.inside import stage

_EARLY_BACKWARDS = 8

_keys = keying.Keys(seed=0)
# The state that the default generator should be in, unless something drew from it unseen.
_expected: list[tuple[Any, int]] = []


def _without_dropout(draw: Draw) -> Any:
    stage.note(stage.report.neutralised, "dropout (off)")
    if draw.name == "scaled_dot_product_attention":
        place, name = 4, "dropout_p"
    else:
        place, name = (1, "p") if "dropout" in draw.name else (recurrent_rate_place(draw), "dropout")
    if place < len(draw.args):
        return draw.call(*draw.args[:place], 0.0, *draw.args[place + 1 :], **draw.kwargs)
    return draw.call(*draw.args, **{**draw.kwargs, name: 0.0})


def _dropout(draw: Draw) -> Any:
    if stage.told.noise_mode == "keyed with dropout":
        batch, ids = stage.current_batch()
        try:
            key, samples, earlier = _keys.next(position().steps, batch, draw.name, ids)
            result = keying.keyed_dropout(draw, mix(key, earlier), samples)
            stage.note(stage.report.neutralised, "dropout (on, keyed by sample)")
            return result
        except CannotKey:
            pass
    return _without_dropout(draw)


def _numbers(draw: Draw, place: NoisePlace) -> Any:
    site = f"{place.file}:{place.line} {place.name}"
    if stage.collating is not None and stage.in_hand is not None and stage.told.noise_mode != "flat":
        stage.note(stage.report.neutralised, "noise (keyed by sample)")
        sample, drawn = stage.in_hand
        drawn[site] += 1
        return keying.shared_numbers(draw, mix(sample, site, drawn[site]))
    batch, ids = stage.current_batch()
    key, samples, earlier = _keys.next(position().steps, batch, site, ids)
    if not place.per_sample or not samples or stage.told.noise_mode == "flat":
        stage.note(stage.report.neutralised, "draws for a whole batch (made equal)")
        flat = place.per_sample and stage.told.noise_mode == "flat"
        return keying.shared_numbers(draw, key if flat else mix(key, earlier), flat=flat)
    stage.note(stage.report.neutralised, "noise (keyed by sample)")
    result = draw.run()
    shape = drawn_shape(draw, result)
    if keying.sample_axis(shape, len(samples), place.axis) is None:
        # A loop over the rows, with one draw for each.
        rounds, row = divmod(earlier, len(samples))
        return keying.shared_numbers(draw, mix(key, samples[row], rounds))
    return keying.keyed_numbers(draw, result, mix(key, earlier), samples, place.axis)


def _neutralise(draw: Draw, proceed: Callable[[], Any]) -> Any:
    # What a data set draws is part of its samples, which are dealt.
    if thread.fetch is not None or draw.is_loaders_seed:
        return proceed()
    _check_generator()
    frame = next(iter(user_stack()), None)
    where = (Path(frame.file).name, frame.line, draw.name) if frame else ("", 0, draw.name)
    place = next((place for place in stage.told.noise if (place.file, place.line, place.name) == where), None)
    if place is None and (stage.collating is not None or thread.module_depth):
        place = NoisePlace(*where, per_sample=draw.kind != "permutation" and stage.collating is not None)
    try:
        if draw.kind == "dropout":
            return _dropout(draw)
        return _unplanned(draw, proceed(), where) if place is None else _numbers(draw, place)
    except CannotKey:
        _doubt(f"`{draw.name}` at {where[0]}:{where[1]}")
        return proceed()
    finally:
        _expected[:] = [(generator, generators.state_digest(generator)) for generator, _ in _expected]


def _unplanned(draw: Draw, result: Any, where: tuple[str, int, str]) -> Any:
    """Noise for each sample that begins late in a run is not in the records, and so has no key."""
    samples = len(stage.current_batch()[1]) if position().backwards > _EARLY_BACKWARDS else 0
    if samples and (shape := drawn_shape(draw, result)):
        is_flattened = draw.kind != "permutation" and shape[0] % samples == 0
        if samples in shape or is_flattened:
            _doubt(f"`{draw.name}` at {where[0]}:{where[1]}")
    return result


def _doubt(what: str) -> None:
    stage.note(
        stage.report.doubts, f"the noise of {what} cannot be made equal on both sides; turn it off for the check"
    )


def _check_generator() -> None:
    if any(generators.state_digest(generator) != state for generator, state in _expected):
        _doubt("an operator inside the model (such as RReLU, or TorchScript's dropout)")


def _forward(forward: steps.Forward) -> None:
    device = next(forward.module.parameters()).device
    generator = generators.torch_generator(None, device)
    _expected[:] = [(generator, generators.state_digest(generator))] if forward.with_gradients else []


def _forward_ended(forward: steps.Forward, output: Any) -> None:
    _check_generator()
    _expected.clear()


def install() -> None:
    draws.handle(Layer.REPLAY, _neutralise)
    steps.forward_begins.connect(_forward)
    steps.forward_ended.connect(_forward_ended)
