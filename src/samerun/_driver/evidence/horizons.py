"""Whether two learning-rate curves are one decay that was given two lengths."""

import bisect
import itertools
import math

from samerun._driver.evidence.schedules import Course, Pair

Points = list[tuple[float, float]]

# Shares of the peak rate.
_SLACK = 0.01
_BARELY_FALLEN = 0.1


def only_length_differs(pair: Pair) -> bool:
    theirs, own = map(_fall, pair.sides)
    # A decay by a constant factor, in each step or at milestones, is not given a length.
    if len(theirs) < 3 or _is_geometric(theirs):
        return False
    if len(own) == 1:
        # It never falls. A peak near the end is a warm-up that has grown with the length.
        return own[0][0] > 0.75 * pair.candidate.count
    bottom = max(theirs[-1][1], own[-1][1])
    if 1 - bottom < _BARELY_FALLEN:
        return True
    # The times at which both have made a quarter and three quarters of their common fall give the stretch.
    levels = 1 - (1 - bottom) / 4, 1 - 3 * (1 - bottom) / 4
    (start, end), (own_start, own_end) = ([_time_at(fall, level) for level in levels] for fall in (theirs, own))
    slack = _SLACK + max(_bend(theirs), _bend(own)) / 4
    for time, share in own:
        matching = start + (time - own_start) * (end - start) / (own_end - own_start)
        if matching <= theirs[-1][0] and abs(share - _between(theirs, matching)) > slack:
            return False
    return True


def _fall(course: Course) -> Points:
    """From the peak until the rate rises again: each step that has a new rate, and that rate's share of the peak."""
    top = course.shape.index(max(course.shape))
    points: Points = [(course.steps[top].count, course.shape[top])]
    for step, share in zip(course.steps[top:], course.shape[top:], strict=True):
        if share > points[-1][1]:
            break
        if share < points[-1][1]:
            points.append((step.count, share))
    return points


def _is_geometric(fall: Points) -> bool:
    factors = [1 - two / one for (_, one), (_, two) in itertools.pairwise(fall[:8]) if one]
    return math.isclose(min(factors), max(factors), rel_tol=1e-7)


def _bend(fall: Points) -> float:
    """The largest change of slope, which says how far a straight line between two points may be off."""
    drops = [one - two for (_, one), (_, two) in itertools.pairwise(fall[:-1] if len(fall) > 3 else fall)]
    return max((abs(one - two) for one, two in itertools.pairwise(drops)), default=0.0)


def _time_at(fall: Points, share: float) -> float:
    return _between([(level, time) for time, level in reversed(fall)], share)


def _between(points: Points, x: float) -> float:
    after = min(max(bisect.bisect(points, x, key=lambda point: point[0]), 1), len(points) - 1)
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (max(x, x0) - x0) * (y1 - y0) / (x1 - x0)
