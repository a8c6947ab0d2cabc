"""The update: its rule, each tensor's settings, clipping, and whatever else changes the weights between two steps."""

import math
from collections.abc import Iterator
from typing import Any

from samerun._driver.compare import Outcome, either, some, state
from samerun._driver.compare.trial import Fact, Trial
from samerun._driver.records.replayed import Gap, relative
from samerun._driver.text import count

# A limit that is only there to get the norm back.
_NO_LIMIT = 1e4


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_alike, one, other))
    return math.isclose(one, other, rel_tol=1e-6) if type(one) is type(other) is float else bool(one == other)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def unequal_settings(trial: Trial) -> Iterator[tuple[int, str, Any, Any, list[str], int]]:
    """For each turn and setting: its value here and on the reference, the tensors concerned, and how many there are."""
    for number, (theirs, *_), ranks in trial.turns:
        their_groups = trial.lead[0].groupings[theirs.grouping]
        for report, own in zip(trial.candidate, ranks, strict=True):
            groups = report.groupings[own.grouping]
            if (own.settings, groups) == (theirs.settings, their_groups):
                continue
            wanted = {name: given for group, given in zip(their_groups, theirs.settings, strict=True) for name in group}
            found: dict[str, list[tuple[Any, Any, str]]] = {}
            for group, given in zip(groups, own.settings, strict=True):
                for name in (name for name in group if name in wanted):
                    for key in (
                        given.keys() & wanted[name].keys()
                        if own.optimizer == theirs.optimizer
                        else {"lr"} & given.keys()
                    ):
                        if not _alike(given[key], wanted[name].get(key)):
                            found.setdefault(key, []).append((given[key], wanted[name].get(key), name))
            for key, tensors in found.items():
                yield number, key, *tensors[0][:2], [name for *_, name in tensors], len(wanted)


def setting_gap(trial: Trial, found: tuple[int, str, Any, Any, list[str], int]) -> Gap:
    turn, key, own, theirs, names, out_of = found
    what = "the learning rate" if key == "lr" else f"`{key}`"
    which = f" of {some(names)}" if len(names) < out_of else ""
    topic: Any = "rate" if key == "lr" else "optimizer"
    gap = Gap(topic, f"{what}{which} is", _shown(own), _shown(theirs), turn, trial.place("optimizer"), names=names)
    gap.is_overwritten = not isinstance(theirs, bool | str)
    return gap


def _settings(trial: Trial, moves_with_the_rate: bool) -> list[Gap]:
    firsts: dict[str, Gap] = {}
    for found in unequal_settings(trial):
        # After the first step, OneCycleLR moves the momentum too.
        is_scheduled = found[1] == "lr" or (found[1] in ("momentum", "betas") and moves_with_the_rate and found[0] > 0)
        if not is_scheduled and found[1] not in firsts:
            firsts[found[1]] = setting_gap(trial, found)
    return list(firsts.values())


def _clip(fact: Fact) -> Gap:
    own, theirs = (f"to {values[-1]:g}" if values else "not at all" for values in (fact.own, fact.theirs))
    what = f"the gradient's {fact.key.removeprefix('clip ')} is clipped"
    return Gap(
        "optimizer",
        what,
        own,
        theirs,
        fact.turn,
        fact.at,
        rank=fact.rank,
        is_overwritten=bool(fact.own and fact.theirs),
    )


def _names(values: list[Any]) -> set[str]:
    return {name for value in values for name in value}


def blocking(trial: Trial, turn: int) -> list[Gap]:
    """What makes this turn's gradients differ, and cannot be given the reference's value."""
    now = [fact for fact in trial.unequal_facts if fact.turn == turn]
    clips = [fact for fact in now if fact.key.startswith("clip ") and not (fact.own and fact.theirs)]
    theirs, own = next((side[0], other[0]) for number, side, other in trial.turns if number == turn)
    is_active = any(clip and clip[0] > clip[1] for clip in (theirs.clip, own.clip))
    return [_clip(fact) for fact in clips if is_active or fact.key == "clip value"][:1]


def holdings(trial: Trial) -> list[Gap]:
    """Tensors that one side trains, and the other has frozen or left out of its optimizers."""
    gaps = []
    steps = {step.index: step for step in trial.steps}

    def lopsided(fact: Fact) -> list[str]:
        step = steps.get(fact.turn)
        moves = {t.name for t in step.gradients if bool(t.own) != bool(t.reference)} if step else set()
        return sorted((_names(fact.own) ^ _names(fact.theirs)) & moves)

    for fact in trial.facts("frozen", lopsided):
        names = lopsided(fact)
        states = either(names[0] in _names(fact.own), "frozen", "trained")
        gaps.append(
            Gap(
                "frozen",
                f"{some(names)} {'is' if len(names) == 1 else 'are'}",
                *states,
                fact.turn,
                None,
                None,
                fact.rank,
                names,
            )
        )
    # Ranks may share the tensors out among their optimizers.
    held = [_names([group for grouping in report.groupings for group in grouping]) for report in trial.candidate]
    is_shared = len(set(map(frozenset, held))) > 1
    for fact in trial.facts("unheld", lambda fact: not is_shared and _names(fact.own) != _names(fact.theirs)):
        names = sorted(_names(fact.own) ^ _names(fact.theirs))
        states = either(names[0] in _names(fact.own), "in no optimizer", "updated")
        topic: Any = "stale" if trial.facts("stale", lambda stale: any(stale.own)) else "optimizer"
        what = f"{some(names)} {'is' if len(names) == 1 else 'are'}"
        gaps.append(Gap(topic, what, *states, fact.turn, trial.place("optimizer"), None, fact.rank, names))
    return gaps


def _updates(trial: Trial, regrouped: set[str]) -> list[Gap]:
    """What the settings do not explain. The candidate was given the reference's, except in a group that mixes them."""
    step = next(
        (step for step in trial.steps if any(t.differs and t.name not in regrouped for t in step.updates)), None
    )
    if step is None:
        return []
    _, (theirs, *_), (own, *_) = next(turn for turn in trial.turns if turn.number == step.index)
    at, names = trial.place("optimizer"), [tensor.name for tensor in step.updates if tensor.differs]
    if own.optimizer != theirs.optimizer:
        return [Gap("optimizer", "the rule is", own.optimizer, theirs.optimizer, step.index, at, names=names)]
    if bool(own.remembered) != bool(theirs.remembered):
        states = either(own.remembered, "kept", "empty")
        return [Gap("optimizer", "the optimizer's state is", *states, step.index, at, names=names)]
    differing = [tensor for tensor in step.updates if tensor.differs]
    sizes = [math.hypot(*(getattr(tensor, side) for tensor in differing)) for side in ("own", "reference")]
    own_size = f"{sizes[0]:.3g} (off by {relative(differing):.2g}, relative)"
    what = f"from equal gradients and settings, {own.optimizer} moves {some(names)} by"
    return [Gap("optimizer", what, own_size, f"{sizes[1]:.3g}", step.index, at, trial.place("step"), names=names)]


def between_steps(trial: Trial) -> list[Gap]:
    if not (found := state.moved(trial, "trained")):
        return []
    gap = state.movement(found)
    gap.topic, gap.what, gap.at = "optimizer", f"after the update, {gap.what}", trial.place("step")
    return [gap]


def compare(trial: Trial, moves_with_the_rate: bool, is_explained: bool, state_differs: bool) -> Outcome:
    """With `is_explained`, something else is known to make the updates differ."""
    gaps = _settings(trial, moves_with_the_rate)
    regrouped = {name for *_, names, out_of in unequal_settings(trial) if len(names) < out_of for name in names}
    has_flag = any(gap.own in ("True", "False") for gap in gaps)
    limits = trial.facts("clip ", lambda fact: fact.own and fact.theirs and min(*fact.own, *fact.theirs) < _NO_LIMIT)
    # As when a moving average is copied into the model to be evaluated or saved.
    may_follow = state_differs and all(
        one.difference.own and one.difference.reference for _, one in state.moved(trial, "trained")
    )
    may_follow |= bool(trial.uncopied_at_start)
    moves = between_steps(trial)
    gaps += [*map(_clip, limits), *([] if may_follow else moves)]
    updates = [] if has_flag else _updates(trial, regrouped)
    rules = sorted({step.optimizer for step in trial.steps})
    outcome = Outcome(
        f"{' and '.join(rules)}: each tensor's settings and update in {count(len(trial.steps), 'step')}", gaps
    )
    if updates and trial.uncopied_at_start:
        outcome.doubt = "the updates differ, as they may where the sides could not be given the same first weights"
    elif updates and is_explained:
        outcome.doubt = "the updates differ, as follows from another finding"
    else:
        outcome.gaps += updates
    if moves and may_follow:
        outcome.doubt = "the weights are changed between two steps, perhaps from the state that differs"
    lone = trial.facts("clip ", lambda fact: not (fact.own and fact.theirs) and min(fact.own + fact.theirs) < _NO_LIMIT)
    if lone and not (trial.is_whole or trial.differing or outcome.doubt):
        outcome.doubt = "only one side clips the gradient, which may take effect in a step that was not replayed"
    return outcome
