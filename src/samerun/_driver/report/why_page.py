"""An explained gap as one page: the gap split by cause, each cause's source, and the study behind them."""

import math
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from samerun._driver.report import study_page
from samerun._driver.report import why_wording as wording
from samerun._driver.report.html.drawing import CANDIDATE, INK, MUTED, REFERENCE, picture, short
from samerun._driver.report.html.page import render
from samerun._driver.report.source import places
from samerun._driver.trials.curves import Curves
from samerun._driver.trials.judge import SIDES
from samerun._driver.why.explaining import Explanation, Split

_COLOURS = {"together": REFERENCE, "left": MUTED}


def to_html(explanation: Explanation, curves: Curves | None = None) -> str:
    study, diagnosis, split = explanation.study, explanation.diagnosis, explanation.split
    shares = []
    if split and math.isfinite(split.together.share):
        caption = "How much of the gap closes when a cause is undone, with the 95% interval."
        height = 0.7 + 0.55 * len(wording.parts(split))
        shares.append(picture("The gap split by cause", caption, partial(_draw_shares, split), height))
    ranked = [cause for cause, _ in split.causes] if split else diagnosis.causes
    return render(
        "why.html",
        verdict=study.judgement.verdict,
        conclusion=wording.conclusion(explanation),
        sides=list(zip(SIDES, study.labels, strict=True)),
        shares=shares,
        rows=wording.table(explanation),
        facts=wording.facts(explanation),
        findings=[finding for cause in (*ranked, *diagnosis.others) for finding in cause.findings],
        places=places,
        pictures=study_page.pictures(study, curves),
    )


def _draw_shares(split: Split, axes: Axes) -> None:
    parts = wording.parts(split)
    for row, (name, part) in enumerate(parts):
        axes.barh(row, part.share, height=0.34, color=_COLOURS.get(name, CANDIDATE))
        if math.isfinite(part.doubt):
            axes.plot(part.share_interval, [row, row], "|-", color=INK, linewidth=1.2, markersize=7)
        axes.text(0, row - 0.26, short(name, 48), fontsize=10, transform=axes.get_yaxis_transform())
    for edge in (0, 1):
        axes.axvline(edge, color=MUTED, linewidth=0.6, alpha=0.5)
    axes.use_sticky_edges = False
    axes.set(ylim=(len(parts) - 0.6, -0.7), yticks=[], xlabel="share of the gap")
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
