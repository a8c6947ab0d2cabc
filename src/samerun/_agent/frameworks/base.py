"""What samerun may ask of a framework's module, and what that module may ask in return."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar, Protocol

from samerun._core.findings import Part


class Loop(Protocol):
    """A framework's own training loop, for skimming. It is asked as an optimizer step begins."""

    # Attributes that give the step's number; and the methods that are told the batch's, with that argument's place.
    step_numbers: ClassVar[tuple[str, ...]]
    batch_number_places: ClassVar[Mapping[str, int]]

    @property
    def accumulation(self) -> int: ...

    def steps(self, optimizer: Any) -> bool:
        """Unlike an optimizer that a callback keeps, perhaps on one rank only, or that of a later loop."""

    def needs_every_step(self) -> bool:
        """Whether its settings make it act on a step that fast-forwarding would leave out."""

    def extensions(self) -> list[Any]:
        """The objects whose methods it calls in each step, which may be the user's."""

    def dataset(self) -> Any: ...

    def steps_to_end(self) -> int:
        """Zero unless a count of steps, and nothing else, ends the run."""

    def steps_left(self) -> float:
        """Until the framework's own counts end the epoch or the run."""

    def next_evaluation(self) -> tuple[int, int] | None:
        """Within an epoch: a number that tells it from the others, and how many steps ahead it is."""

    def advance(self, steps: int) -> None: ...


class Gpus(Protocol):
    """The stand-in for GPUs that are not there."""

    def is_on(self) -> bool: ...

    def ask(self, what: str) -> bool:
        """The script needs a GPU for `what`. True if the stand-in takes its place."""

    def count(self) -> int: ...

    def device(self, index: int) -> Any: ...

    def own_device(self, local_rank: int) -> Any:
        """The one that the script has selected, or else that of its rank."""

    def calling_module(self) -> str: ...


class Evaluations(Protocol):
    """The replay's comparison of what the sides report."""

    def collected(self, metrics: Mapping[str, Any]) -> None:
        """Values that the framework keeps, which the user may never be shown."""

    def unheard(self, run: Callable[[], Any]) -> Any:
        """What `run` reports is not compared."""

    def first_rows(self, batch: Any, size: int, kept: int) -> Any: ...

    def in_batches(self, size: int, ranks: int) -> None: ...

    def neutralised(self, what: str) -> None: ...


def selves(frames: Sequence[FrameType], *modules: str) -> list[Any]:
    """The objects whose methods in these modules are running, innermost first."""
    own = (frame for frame in frames if frame.f_globals.get("__name__") in modules)
    return [found for frame in own if (found := frame.f_locals.get("self")) is not None]


def attributes(holder: Any, names: str) -> dict[str, Any]:
    """Those that its release has."""
    return {name: getattr(holder, name) for name in names.split() if hasattr(holder, name)}


class Framework:
    """Classes are given by name, so that nothing is imported for them. Targets are as `intercept` takes them."""

    # Their code is never the user's, even in an editable install.
    packages: tuple[str, ...] = ()
    # The record's word for it, where an optimizer step is called from one of `stepping_modules`.
    name = ""
    stepping_modules: tuple[str, ...] = ()
    # Its objects on the stack lead to the model.
    holds_the_model = False
    # It decides when training ends, and `loop_at` finds that loop.
    runs_the_loop = False

    # Modules that depend on the setup: each with the attribute that holds what it wraps, or only called under DDP.
    wrappers: ClassVar[Mapping[str, str]] = {}
    uncalled_modules: tuple[str, ...] = ()
    # Base classes whose reading of `training` changes no result.
    modeless_bases: tuple[str, ...] = ()
    # Attributes that it sets on modules for its own ends.
    bookkeeping: tuple[str, ...] = ()
    # Base classes of its callbacks, in which the user may keep state of the training.
    callbacks: tuple[str, ...] = ()
    # As "package:Class": those that hold data, and those that count for a report. Neither holds state of the training.
    data_holders: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    # Its samplers that give an index at most once in a pass, and its data sets that wrap one in `dataset`.
    samplers_without_repeats: tuple[str, ...] = ()
    dataset_wrappers: tuple[str, ...] = ()
    # Modules whose draws only order the data, and whose objects keep their own count of the epochs.
    loading_modules: tuple[str, ...] = ()
    # Functions that set the script's seed again.
    reseeding_functions: tuple[str, ...] = ()

    # Targets that samerun treats as it does torch's own.
    reading_ahead: tuple[str, ...] = ()
    # They iterate over batches that are made anew from those of `inner_loader`.
    rebatching: tuple[str, ...] = ()
    # They give the training thread a batch that another has read.
    taking: tuple[str, ...] = ()
    # They build the object that holds the batch size, of a framework that makes the loaders itself.
    configuring: tuple[str, ...] = ()
    # Methods that take a metric's name and value, which the framework reports later.
    logging_a_metric: tuple[str, ...] = ()
    clipping_by_norm: tuple[str, ...] = ()
    reporting: tuple[str, ...] = ()
    ending_a_worker: tuple[str, ...] = ()
    seeding: tuple[str, ...] = ()
    # Constructors of the objects that `settings` is given.
    holding_settings: tuple[str, ...] = ()
    # They take a loader and the epoch's number, which they are to pass on to its sampler.
    telling_the_epoch: tuple[str, ...] = ()
    # Its own entries in the manifest: the other targets that a part's proof rests on, and the late arrivals.
    hooks: ClassVar[Mapping[Part, tuple[str, ...]]] = {}
    arrivals: ClassVar[Mapping[str, tuple[int, ...]]] = {}

    # Set in the sandbox, so that it sends nothing.
    offline_variables: ClassVar[Mapping[str, str]] = {}

    def drives(self, calling_modules: Collection[str]) -> bool:
        return any(module.startswith(self.stepping_modules) for module in calling_modules)

    def loop_at(self, frame: FrameType) -> Loop | None:
        return None

    def settings(self, frames: Sequence[FrameType], holders: Sequence[Any]) -> Mapping[str, Mapping[str, Any]]:
        """As they are resolved at an optimizer step under these frames, by what holds them.

        It leaves out those that the stand-in sets, and those that only say how many processes there are.
        """
        return {}

    def inner_loader(self, loader: Any) -> tuple[Any, bool]:
        """Of a loader of its own: the `DataLoader` that it reads, and whether one rank does so for all.

        For `rebatching`, None where it hands on that loader's batches as they are.
        """
        return loader, False

    def reduces_for_itself(self, callers: Collection[tuple[str, str]]) -> bool:
        """Whether a collective under these files and functions is no part of an evaluation."""
        return False

    def stand_in(self, gpus: Gpus) -> None:
        """Keep it on its CPU path, with its model on a pretend GPU."""

    def keep_offline(self) -> None:
        """Turn off what it would send to a tracker or a hub."""

    def compare_evaluations(self, evaluations: Evaluations) -> None:
        """Show the replay what `reporting` does not."""
