"""Follows the operators of the first steps, to see which tensors come from the samples and where a draw's numbers go.

A draw such as `torch.randn(32, 8)` may be noise for 32 samples or for 32 layers, and only its use tells. So the script
gets its own numbers, and whatever it makes of them is also made of the keyed ones. If that meets the samples row for
row, the keyed values take the place of the plain ones, before anything else has depended on them.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, steps
from samerun._agent.loop.signals import PerReplica, position, thread
from samerun._agent.remedies import compiled, progress, samples
from samerun._tensors import sample_axis
from samerun._tensors.sample_axis import Operation, Place

# Enough for two optimizers to take turns, and for a step of many micro-batches.
_FEWEST_STEPS, _FEWEST_BACKWARDS = 2, 8
_MOST_OPERATIONS = 1_000_000
_MOST_TWINS = 256


@dataclass(eq=False)
class _Question:
    """Whether some draws, which have gone into the same tensors, belong to the samples."""

    answers: list[Callable[[bool], None]]
    twins: list["_Twin"] = field(default_factory=list)


@dataclass(eq=False)
class _Twin:
    tensor: Tensor
    keyed: Tensor
    place: Place
    question: _Question
    is_view: bool = False


class _Until(NamedTuple):
    steps: int = _FEWEST_STEPS
    backwards: int = _FEWEST_BACKWARDS


class _Follower(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = WeakIdKeyDictionary()
        self.twins: dict[int, _Twin] = {}
        self.until: _Until | None = _Until()
        self.operations = 0
        self.is_entered = False
        self.sees_all = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(operator, args, kwargs or {})
        # A scalar that autograd saved as a tensor reaches a mode as a number again.
        if operator is torch.ops.aten._local_scalar_dense.default and not isinstance(args[0], Tensor):
            return args[0]
        if self.twins and thread.fetch is not None:
            self.give_up()
        if not self.sees_all or thread.drawing or thread.fetch is not None or steps.in_backward():
            return operator(*args, **operation.kwargs)
        self.operations += 1
        inputs = [] if operation.name.startswith("new_") else _tensors((args, kwargs))
        with self._unless_it_fails():
            self._meet(operation, inputs)
        result = operator(*args, **operation.kwargs)
        with self._unless_it_fails():
            self._pass_on_twins(operation, inputs, _tensors(result))
            self._pass_on_places(operation, inputs, _tensors(result))
        return result

    @contextlib.contextmanager
    def _unless_it_fails(self) -> Iterator[None]:
        """An operator or a kind of tensor that cannot be followed only ends the questions."""
        try:
            yield
        except Exception:
            self.give_up()

    def _twins_among(self, operation: Operation, inputs: list[Tensor]) -> list[_Twin]:
        uses_values = not operation.name.endswith("_like")
        return [self.twins[id(tensor)] for tensor in inputs if uses_values and id(tensor) in self.twins]

    def _meet(self, operation: Operation, inputs: list[Tensor]) -> None:
        rows = [(tensor, self.places[tensor]) for tensor in inputs if tensor in self.places]
        for twin in self._twins_among(operation, inputs) if rows else ():
            self.answer(
                twin.question, any(sample_axis.are_paired(operation, (twin.tensor, twin.place), row) for row in rows)
            )

    def _pass_on_twins(self, operation: Operation, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not (sources := self._twins_among(operation, inputs)):
            return
        question = sources[0].question
        for other in {twin.question for twin in sources} - {question}:
            question.answers += other.answers
            question.twins += other.twins
            for twin in other.twins:
                twin.question = question
        places = [{sample_axis.in_result(operation, s.tensor, s.place, result) for s in sources} for result in results]
        are_rows = places and all(len(found) == 1 and min(found).axis is not None for found in places)
        if not (are_rows and self._can_be_repeated(operation)) or len(self.twins) > _MOST_TWINS:
            return self.answer(question, False)
        args, kwargs = tree_map_only(Tensor, self._keyed_form, (operation.args, dict(operation.kwargs)))
        is_view = any(returned.alias_info for returned in operation.operator._schema.returns)
        for result, keyed, (place,) in zip(results, _tensors(operation.operator(*args, **kwargs)), places, strict=True):
            if keyed.shape != result.shape:
                return self.answer(question, False)
            self.add(_Twin(result, keyed, place, question, is_view))

    def _keyed_form(self, tensor: Tensor) -> Tensor:
        return self.twins[id(tensor)].keyed if id(tensor) in self.twins else tensor

    def _can_be_repeated(self, operation: Operation) -> bool:
        written = [value for formal, value in operation.named() if formal.alias_info and formal.alias_info.is_write]
        return (
            operation.operator.namespace == "aten"
            and torch.Tag.nondeterministic_seeded not in operation.operator.tags
            # It updates its statistics without saying so.
            and "batch_norm" not in operation.name
            and all(id(tensor) in self.twins for tensor in _tensors(written))
        )

    def _pass_on_places(self, operation: Operation, inputs: list[Tensor], results: list[Tensor]) -> None:
        sources = [(tensor, self.places[tensor]) for tensor in inputs if tensor in self.places]
        for result in results if sources else ():
            found = [sample_axis.in_result(operation, tensor, place, result) for tensor, place in sources]
            place = next((place for place in found if place.axis is not None), found[0])
            # A tensor in the shape of something that holds no rows has nothing of the samples.
            if place.axis is not None or not operation.name.endswith("_like"):
                self.mark(result, place)
            if (whole := result._base) is not None and whole not in self.places and result is inputs[0]:
                self.mark(whole, sample_axis.in_batch(whole, place.samples))

    def mark(self, tensor: Tensor, place: Place) -> None:
        if not isinstance(tensor, nn.Parameter):
            self.places[tensor] = place

    def add(self, twin: _Twin) -> None:
        self.twins[id(twin.tensor)] = twin
        twin.question.twins.append(twin)

    def answer(self, question: _Question, belongs: bool) -> None:
        twins, answers = question.twins, question.answers
        question.twins, question.answers = [], []
        drawing, thread.drawing = thread.drawing, True
        try:
            for twin in twins:
                self.twins.pop(id(twin.tensor), None)
                if belongs:
                    self.mark(twin.tensor, twin.place)
                if belongs and not twin.is_view:
                    # Through `data`, since autograd may have saved the tensor.
                    twin.tensor.data.copy_(twin.keyed)
            for tell in answers:
                tell(belongs)
        finally:
            thread.drawing = drawing

    def give_up(self) -> None:
        for question in {twin.question for twin in self.twins.values()}:
            self.answer(question, False)

    def begin(self) -> None:
        # Only at the bottom of the stack is it sure not to come between a script's own mode and that mode's exit.
        if not self.is_entered and _get_current_dispatch_mode() is None and progress.is_training_thread():
            self.__enter__()  # type: ignore[no-untyped-call]
            self.is_entered = True
        self.sees_all = self.is_entered

    def pause(self) -> None:
        self.give_up()
        self.sees_all = False
        if self.is_entered and _get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self.is_entered = False


_follower = PerReplica(_Follower)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_following() -> bool:
    return _follower().sees_all


def follow_again() -> None:
    """From the next batch on."""
    follower, here = _follower(), position()
    follower.until, follower.operations = _Until(here.steps + _FEWEST_STEPS, here.backwards + _FEWEST_BACKWARDS), 0


def place_of(tensor: Tensor) -> Place | None:
    """None for a tensor that was not seen to come from the samples."""
    place: Place | None = _follower().places.get(tensor)
    return place


def mark(tensor: Tensor, place: Place) -> None:
    _follower().mark(tensor, place)


def ask(plain: Tensor, keyed: Tensor, place: Place, tell: Callable[[bool], None]) -> None:
    """`tell` hears, by the next backward pass, whether `plain` has been given the values of `keyed`."""
    _follower().add(_Twin(plain, keyed, place, _Question([tell])))


def end_questions_about(values: Sequence[Any]) -> None:
    """For a use that is no operator, or that is not followed."""
    follower = _follower()
    for value in values if follower.twins else ():
        if twin := follower.twins.get(id(value)):
            follower.answer(twin.question, False)


def end_questions() -> None:
    _follower().give_up()


def _read(call: Call, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        end_questions_about([tensor])
    return call(tensor, *args, **kwargs)


def _end_if_done() -> None:
    follower, here = _follower(), position()
    if (until := follower.until) is not None and not here.micro_batch:
        is_done = here.steps >= until.steps and here.backwards >= until.backwards
        follower.until = None if is_done else until
    if follower.operations > _MOST_OPERATIONS:
        follower.until = None
    if follower.until is None and follower.is_entered:
        follower.pause()
        follower.places.clear()


def _delivered(batch: batches.Batch) -> None:
    _end_if_done()
    follower = _follower()
    if follower.until is not None and samples.may_train(batch):
        follower.begin()
        for tensor in (tensor for held in batch.tensors if (tensor := held()) is not None):
            follower.mark(tensor, sample_axis.in_batch(tensor, batch.size))


def _forward(forward: steps.Forward) -> None:
    """What a model is given as rows are its samples, even if they were drawn, or no loader gave them as tensors."""
    follower = _follower()
    if not forward.with_gradients and follower.operations > _MOST_OPERATIONS:
        _end_if_done()
    if follower.until is None or compiled.is_running() or (held := samples.in_hand()) is None or not held.ids:
        return
    if forward.with_gradients:
        follower.begin()
    inputs = [tensor for _, tensor in forward.inputs]
    rows = [
        (tensor, place) for tensor in inputs if (place := sample_axis.in_batch(tensor, len(held.ids))).axis is not None
    ]
    leads = not any(tensor in follower.places for tensor in inputs)
    for number, (tensor, place) in enumerate(rows):
        is_first, twin = leads and not number, follower.twins.get(id(tensor))
        if twin is None and (is_first or tensor.dim() > 1) and (place_of(tensor) or Place(0)).axis is None:
            follower.mark(tensor, place)
        elif twin and is_first and twin.place == place and (tensor.dim() > 1 or not tensor.is_floating_point()):
            follower.answer(twin.question, True)


def install() -> None:
    compiled.install()
    compiled.entered.connect(lambda: _follower().pause())
    batches.delivered.connect(_delivered)
    steps.optimizer_built.connect(lambda _: follow_again())
    steps.forward_begins.connect(_forward)
    steps.backward_begins.connect(end_questions)
    steps.step_counted.connect(_end_if_done)
    os.register_at_fork(after_in_child=lambda: _follower().pause())
    for name in ("tolist", "numpy", "__deepcopy__", "__reduce_ex__", "__dlpack__"):
        intercept(f"torch:Tensor.{name}", Layer.REMEDY, _read)
