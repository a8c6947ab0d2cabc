"""Keys dropout and other noise by step and sample, where it was seen to belong to the samples."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import draws, steps
from samerun._agent.loop.draws import Draw, drawn_shape
from samerun._agent.loop.signals import PerReplica, position, thread
from samerun._agent.noise import keyed_draws, reseeding
from samerun._agent.noise.keyed_draws import CannotKey
from samerun._agent.remedies import compiled, draw_keys, lineage, notes, progress, samples
from samerun._agent.remedies.draw_keys import Ticket, book
from samerun._agent.remedies.samples import InHand
from samerun._agent.user_code import user_stack
from samerun._core import remedies
from samerun._core.remedies import Measured
from samerun._tensors import sample_axis
from samerun._tensors.keyed import mix
from samerun._tensors.sample_axis import Place

_CODE = "shared-noise"
_MOST_ATTEMPTS = 3
# The axis of a draw whose rows are known not to lie sample by sample.
_SCATTERED = -1


@dataclass
class _Site:
    """What was seen of the draws at one place in the code. `belongs` is None until one has been judged."""

    belongs: bool | None = None
    axis: int | None = None
    # The backward pass before which it was judged. Until then, every call must agree.
    window: int = -1
    attempts: int = 0


_sites: PerReplica[dict[Hashable, _Site]] = PerReplica(dict)
# From a check: for a line that draws while training, whether its numbers grow with the batch, and along which axis.
_measured: dict[str, tuple[bool, int | None]] = {}


def line_of(draw: Draw) -> str:
    frame = next(iter(user_stack()), None)
    return remedies.line(draw.name, frame.file, frame.line) if frame else f"`{draw.name}`"


def _cure(draw: Draw, proceed: Callable[[], Any]) -> Any:
    # The replay gives every draw numbers of its own.
    if thread.fetch is not None or any(layer is Layer.REPLAY for layer, _ in draws.handlers):
        return proceed()
    lineage.end_questions_about([*draw.args, *draw.kwargs.values()])
    if draw.kind == "permutation" or _is_being_captured():
        return proceed()
    if not (progress.is_training_thread() or steps.in_backward()):
        if thread.module_depth and torch.is_grad_enabled():
            notes.could_not(_CODE, "no remedy reaches a draw in a model's own threads, as under `nn.DataParallel`")
        return proceed()
    try:
        if steps.in_backward():
            ticket = book().repeated(draw)
            return _numbers(draw, ticket)[0] if ticket else proceed()
        held = samples.in_hand()
        if held is not None and held.ids and (draw.kind == "dropout" or not _chooses_or_evaluates(draw, held)):
            return _in_training(draw, held, proceed)
    except CannotKey:
        pass
    return proceed()


def _is_being_captured() -> bool:
    """A graph would keep one step's keys for ever, and a transform such as `vmap` has rules of its own for draws."""
    return (
        compiled.is_running()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _chooses_or_evaluates(draw: Draw, held: InHand) -> bool:
    """With no loader, that is how rows are picked, and only gradients tell training from the rest."""
    if held.batch is not None:
        return False
    is_choice = draw.kind == "choice" and not thread.module_depth
    return not torch.is_grad_enabled() or (is_choice and len(drawn_shape(draw, _without_a_trace(draw))) <= 1)


def _in_training(draw: Draw, held: InHand, proceed: Callable[[], Any]) -> Any:
    if _measured and draw.kind != "dropout" and (measured := _measured.get(line_of(draw))) is not None:
        return _key(draw, held, measured[1]) if measured[0] else proceed()
    site = _sites().setdefault(_place_in_code(draw), _Site())
    if draw_keys.has_own_generator(draw):
        return _leave_alone(draw, held, site, proceed)
    if precedent := book().precedent(draw, held):
        if precedent.is_keyed is None:
            lineage.end_questions()
        return _key(draw, held, precedent.axis) if precedent.is_keyed else proceed()
    if site.belongs and site.window != position().backwards:
        return _key(draw, held, site.axis)
    if site.belongs is not False and lineage.is_following() and (result := _judge(draw, held, site)) is not None:
        return result
    book().note_plain(draw, held)
    if site.belongs is None and not lineage.is_following() and site.attempts < _MOST_ATTEMPTS:
        # It began late, or comes before the model where no loader announces a batch.
        site.attempts += site.window != position().backwards
        site.window = position().backwards
        lineage.follow_again()
        return proceed()
    return _leave_alone(draw, held, site, proceed)


def _leave_alone(draw: Draw, held: InHand, site: _Site, proceed: Callable[[], Any]) -> Any:
    result = proceed()
    if site.belongs is not False and (draw.kind == "dropout" or math.prod(drawn_shape(draw, result)) > 1):
        _conclude(site, line_of(draw), False, None)
    site.belongs = False
    return result


def _place_in_code(draw: Draw) -> Hashable:
    """The call, and the two innermost frames outside PyTorch. Those further out change from step to step."""
    found: list[Hashable] = [draw.name, getattr(_first_tensor(draw), "ndim", None)]
    frame: FrameType | None = draw.caller
    while frame is not None and len(found) < 5:
        if frame is draw.caller or not (frame.f_globals.get("__name__") or "").startswith(("torch.", "samerun.")):
            found.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def _first_tensor(draw: Draw) -> Tensor | None:
    return next((value for value in (*draw.args, *draw.kwargs.values()) if isinstance(value, Tensor)), None)


def _judge(draw: Draw, held: InHand, site: _Site) -> Any:
    """None where it must run as it is."""
    given = (value for value in (*draw.args, *draw.kwargs.values()) if isinstance(value, Tensor))
    place = next(filter(None, map(lineage.place_of, given)), None)
    if place is None or (place.axis is None and draw.kind != "dropout"):
        return _on_trial(draw, held, site, line_of(draw)) if reseeding.is_generator(draw.generator) else None
    _conclude(site, line_of(draw), True, place.axis if place.rounds == 1 else _SCATTERED)
    result = _key(draw, held, site.axis)
    # A recurrent layer also returns its last states, whose samples lie along another axis.
    for number, tensor in enumerate(result if isinstance(result, tuple) else [result]):
        lineage.mark(tensor, Place(place.samples, 1) if number else place)
    return result


def _on_trial(draw: Draw, held: InHand, site: _Site, line: str) -> Tensor | None:
    """The plain draw, if it has an axis that could be the samples', with the question open where its numbers go."""
    given = _first_tensor(draw)
    is_in_place = draw.name.endswith("_") or (draw.kind == "dropout" and draw.argument(3, "inplace", False) is True)
    if isinstance(given, nn.Parameter) or (given is not None and given.requires_grad and draw.kind == "dropout"):
        return None
    if is_in_place and (draw.kind == "dropout" or given is None or given._base is not None):
        return None
    probe = _without_a_trace(draw)
    shape = drawn_shape(draw, probe)
    axis = sample_axis.guess(shape, len(held.ids), sample_axis.merged_rows(shape, len(held.ids)))
    if axis is None or not isinstance(probe, Tensor) or probe.requires_grad or "out" in draw.kwargs:
        return None
    ticket = book().issue(draw, _name(draw), held, axis, on_trial=True)
    keyed, remarks = _numbers(draw, ticket)
    keyed, plain = keyed.clone(), draw.run()
    book().note_state()

    def tell(belongs: bool) -> None:
        book().settle(ticket, belongs)
        _conclude(site, line, belongs, axis)
        if belongs:
            _tell(held, ticket, remarks)

    lineage.ask(plain, keyed, Place(len(held.ids), axis), tell)
    return plain  # type: ignore[no-any-return]


def _conclude(site: _Site, line: str, belongs: bool, axis: int | None) -> None:
    site.belongs, site.axis, site.window = belongs and site.belongs is not False, axis, position().backwards
    if not belongs:
        notes.could_not(_CODE, f"{line} is left alone, since it was not seen to draw for the samples. {notes.MEASURE}")


def _name(draw: Draw) -> str:
    return draw.name if draw.kind == "dropout" else line_of(draw)


def _key(draw: Draw, held: InHand, axis: int | None) -> Any:
    ticket = book().issue(draw, _name(draw), held, axis)
    draw.keyed_by = hash((ticket.key, ticket.earlier, *ticket.ids))
    result, remarks = _numbers(draw, ticket)
    _tell(held, ticket, remarks)
    return result


# Whether it is a change or a limit, and its text.
Remarks = list[tuple[Callable[[str, str], None], str]]


def _numbers(draw: Draw, ticket: Ticket) -> tuple[Any, Remarks]:
    key, ids, earlier = ticket.key, ticket.ids, ticket.earlier
    try:
        if ticket.axis == _SCATTERED:
            raise CannotKey
        if draw.kind == "dropout":
            return _dropout(draw, ticket)
        result = _without_a_trace(draw)
        shape = drawn_shape(draw, result)
        if math.prod(shape) < len(ids) or not shape:
            # A loop over the rows, with one draw for each.
            rounds, row = divmod(earlier, len(ids))
            result = keyed_draws.salted(draw, mix(key, ids[row], rounds))
        else:
            hint = sample_axis.merged_rows(shape, len(ids)) if ticket.axis is None else ticket.axis
            result = keyed_draws.keyed_numbers(draw, result, mix(key, earlier), ids, hint)
        return result, [(notes.changed, f"{line_of(draw)} is keyed by step and sample")]
    except CannotKey:
        limit = f"{line_of(draw)} cannot be keyed by sample. It differs between ranks, but changes with their number"
        return keyed_draws.salted(draw, mix(key, earlier, *ids)), [(notes.could_not, limit)]


def _dropout(draw: Draw, ticket: Ticket) -> tuple[Tensor, Remarks]:
    given = _first_tensor(draw)
    shape = () if given is None or given.is_nested else given.shape
    hint = sample_axis.merged_rows(shape, len(ticket.ids)) if ticket.axis is None else ticket.axis
    result = keyed_draws.keyed_dropout(draw, mix(ticket.key, ticket.earlier), ticket.ids, hint)
    remarks: Remarks = [(notes.changed, "dropout masks are keyed by step and sample")]
    if draw.name == "scaled_dot_product_attention":
        limit = (
            "keyed attention dropout cannot use a fused kernel, so on a GPU attention is slower and holds its whole "
            "matrix of weights. An attention dropout of 0 keeps the kernel"
        )
        remarks.append((notes.could_not, limit))
    return result, remarks


def _tell(held: InHand, ticket: Ticket, remarks: Remarks) -> None:
    for say, text in remarks:
        say(_CODE, text)
    if not held.by_index:
        notes.could_not(
            _CODE,
            "no loader's indices name the samples, so noise is keyed by their place in the step. It differs between "
            "ranks, but may change with their number",
        )
    if ticket.step != progress.step():
        notes.could_not("frozen-noise", f"noise that the script repeats in later steps stays so. {notes.MEASURE}")


def _without_a_trace(draw: Draw) -> Any:
    """The generator must not move by an amount that depends on this rank's batch."""
    with reseeding.borrowed([draw.generator]):
        return draw.run()


def _compiled_code_runs() -> None:
    if samples.in_hand() is not None:
        notes.could_not(_CODE, "no remedy reaches a draw inside `torch.compile`. Use `samerun.invariant` there")


def install(measured: Measured, afresh: bool) -> None:
    _measured.update(measured.noise)
    samples.install()
    draw_keys.install(afresh)
    lineage.install()
    compiled.entered.connect(_compiled_code_runs)
    draws.handle(Layer.REMEDY, _cure)
