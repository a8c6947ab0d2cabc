"""Learns from both sides' draws how each must be keyed, where a side alone could only guess from its shape."""

import statistics

from samerun._core.replay import DrawSite, Pairing, Report

# A draw without gradients in fewer of the turns than this belongs to an evaluation.
_ROUTINE_SHARE = 0.3


def pairings(lead: list[Report], candidate: list[Report], has_loader: bool) -> dict[str, Pairing]:
    """Only for the draws where the guess may have been wrong."""
    found = {}
    for site, theirs in lead[0].draws.items():
        own = [report.draws[site] for report in candidate if site in report.draws]
        is_rare = theirs.turns < _ROUTINE_SHARE * len(lead[0].steps)
        if own and theirs.kind != "permutation" and (pairing := _pairing(theirs, own, is_rare, has_loader)) is not None:
            found[site] = pairing
    return found


def couples_samples(lead: list[Report], candidate: list[Report]) -> str | None:
    """A permutation of a batch's own samples, as mixup draws, cannot be the same one for batches of other sizes."""
    for site, theirs in lead[0].draws.items():
        own = candidate[0].draws.get(site)
        lengths = [{shape[0] for shape in side.shapes if shape[2:] == shape[:1]} for side in (theirs, own) if side]
        if theirs.kind == "permutation" and len(lengths) == 2 and all(lengths) and lengths[0] != lengths[1]:
            return site
    return None


def _pairing(theirs: DrawSite, own: list[DrawSite], is_rare: bool, has_loader: bool) -> Pairing | None:
    shapes = [theirs.shapes, [shape for site in own for shape in site.shapes]]
    every = shapes[0] + shapes[1]
    if not all(shapes):
        return None
    is_dropout = theirs.kind == "dropout"
    if is_rare and not theirs.with_gradients and not (has_loader and all(_is_exact(shape) for shape in every)):
        return "flat"
    if not is_dropout and _loops_over_rows([theirs, *own]):
        return "rows"
    forms = [{tuple(shape[2:]) for shape in side} for side in shapes]
    if len({shape[0] for shape in every}) > 1 and len(forms[0] | forms[1]) == 1:
        return "shared" if any(shape[1] >= 0 for shape in every) else None
    if all(shape[1] < 0 for shape in every) and forms[0] == forms[1]:
        return None
    for axis in range(min(len(shape) for shape in every) - 2):
        if all(shape[2 + axis] == shape[0] for shape in every):
            rest = [{(*shape[2 : 2 + axis], *shape[3 + axis :]) for shape in side} for side in shapes]
            if any(shape[1] != axis for shape in every):
                return axis
            # Rows that are padded to other lengths only pair up if the padding is at their ends.
            return "flat" if is_dropout and len(rest[0] | rest[1]) > 1 else None
    chooses_rows = theirs.kind == "choice" and not (has_loader or theirs.in_module) and theirs.with_gradients
    return "own" if chooses_rows else "flat"


def _is_exact(shape: list[int]) -> bool:
    return shape[1] >= 0 and shape[2 + shape[1]] == shape[0]


def _loops_over_rows(sites: list[DrawSite]) -> bool:
    counts = [(samples, calls) for site in sites for samples, calls in site.calls if samples]
    each = [calls / samples for samples, calls in counts]
    return len({samples for samples, _ in counts}) > 1 and len(set(each)) == 1 and statistics.mode(each).is_integer()
