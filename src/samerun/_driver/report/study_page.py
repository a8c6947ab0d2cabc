"""A study as one page: every seed, the gap against the margin, and the curves."""

import math
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from samerun._driver.report import study_wording as wording
from samerun._driver.report.html.drawing import (
    BAD,
    CANDIDATE,
    INK,
    MUTED,
    REFERENCE,
    RULE,
    Picture,
    legend,
    picture,
    short,
)
from samerun._driver.report.html.page import render
from samerun._driver.trials.curves import Curves
from samerun._driver.trials.judge import SIDES
from samerun._driver.trials.study import Study

_COLOURS = (REFERENCE, CANDIDATE)
_MOST_CURVES = 30


def to_html(study: Study, curves: Curves | None = None) -> str:
    return render(
        "study.html",
        verdict=study.judgement.verdict,
        conclusion=wording.conclusion(study),
        sides=list(zip(SIDES, study.labels, strict=True)),
        facts=wording.facts(study),
        rows=wording.table(study),
        pictures=pictures(study, curves),
    )


def pictures(study: Study, curves: Curves | None = None) -> list[Picture]:
    drawn = []
    if study.judgement.compared:
        caption = "Candidate minus reference. Each dot is a seed, and the bar is the 95% interval of their mean."
        caption += " The band is the margin." * (study.judgement.margin is not None)
        drawn.append(picture("The gap", caption, partial(_draw_gap, study), height=1.9))
        drawn.append(picture("Every seed", "A line joins the two runs of a seed.", partial(_draw_seeds, study)))
    if curves:
        caption = f"One line for each run, against {curves.axis}."
        drawn.append(picture("Curves", caption, partial(_draw_curves, curves, study.metric)))
    return drawn


def _draw_gap(study: Study, axes: Axes) -> None:
    result = study.judgement
    gaps = [b.value - a.value for a, b in study.pairs if a.value is not None and b.value is not None]
    if result.margin is not None:
        axes.axvspan(-result.margin, result.margin, color=RULE, alpha=0.6, linewidth=0)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    # Staggered, so that equal gaps do not hide one another.
    axes.plot(gaps, [1 + 0.12 * (index % 5 - 2) for index in range(len(gaps))], "o", color=MUTED, markersize=4)
    colour = BAD if result.reason == "gap" else INK
    if math.isfinite(result.interval[0]):
        axes.plot(result.interval, [0, 0], "|-", color=colour, linewidth=2, markersize=10)
    axes.plot([result.gap], [0], "D", color=colour)
    axes.set_yticks([0, 1], ["mean", "seeds"])
    axes.set(ylim=(-0.6, 1.6), xlabel=f"gap in {short(study.metric, 30)}")
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _draw_seeds(study: Study, axes: Axes) -> None:
    values = [[math.nan if run.value is None else run.value for run in pair] for pair in study.pairs]
    axes.plot([0, 1, math.nan] * len(values), [y for pair in values for y in (*pair, math.nan)], color=RULE)
    for side, colour in enumerate(_COLOURS):
        axes.plot([side] * len(values), [pair[side] for pair in values], "o", color=colour, markersize=5, alpha=0.8)
    axes.set_xticks([0, 1], SIDES)
    axes.set(xlim=(-0.4, 1.4), ylabel=short(study.metric, 24))
    axes.yaxis.set_major_locator(MaxNLocator(4))


def _draw_curves(curves: Curves, metric: str, axes: Axes) -> None:
    key = {}
    for side, runs, colour, dashes in zip(SIDES, curves.sides, _COLOURS, ("-", "--"), strict=True):
        for curve in [curve for curve in runs if curve][:_MOST_CURVES]:
            x, y = zip(*curve, strict=True)
            marker = "o" if len(x) == 1 else ""
            (key[side],) = axes.plot(x, y, dashes, color=colour, marker=marker, linewidth=1.1, alpha=0.75)
    legend(axes, key)
    axes.set(xlabel=curves.axis, ylabel=short(metric, 24))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
