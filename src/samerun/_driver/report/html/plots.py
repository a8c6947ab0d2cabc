"""Pictures on axes: curves for both sides, and error by layer."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from samerun._driver.report.html.drawing import BAD, CANDIDATE, INK, MUTED, REFERENCE, Picture, legend, picture, short

_SERIES = 64
_NAMED_SERIES = 6
_POINTS = 2400
_LAYERS = 14
_SIDES: dict[str, dict[str, Any]] = {
    "reference": {"color": REFERENCE, "linewidth": 2},
    "candidate": {"color": CANDIDATE, "linewidth": 2, "linestyle": (0, (3, 1.5))},
}
_OTHER_COLOURS = ("#2aa876", "#a56de2", "#d6609a", MUTED)


def curves(evidence: Sequence[Mapping[str, Any]]) -> Iterator[Picture]:
    for curve in evidence:
        series = {name: points for name, points in curve["series"].items() if len(points)}
        if series:
            title, across = str(curve["title"]), str(curve["x"])
            caption = f"The first {_SERIES} of {len(series):,} curves are drawn." if len(series) > _SERIES else ""
            drawn = dict(itertools.islice(series.items(), _SERIES))
            yield picture(
                f"{title[:1].upper()}{title[1:]} against {across}", caption, partial(_draw_curves, drawn, across)
            )


def layers(evidence: Sequence[Mapping[str, Any]]) -> Iterator[Picture]:
    if not evidence:
        return
    beyond = [index for index, layer in enumerate(evidence) if _excess(layer) > 1]
    worst = sorted(range(len(evidence)), key=lambda index: -_excess(evidence[index]))
    shown = sorted(list(dict.fromkeys([*beyond[:1], *worst]))[:_LAYERS])
    caption = (
        f"Beyond the tolerance: {len(beyond):,} of {len(evidence):,}. The floor is the error that rounding alone makes."
    )
    if len(shown) < len(evidence):
        caption += f" The {len(shown)} worst are drawn" + (", with the first to differ." if beyond else ".")
    draw = partial(_draw_layers, [evidence[index] for index in shown])
    yield picture("Error by layer", caption, draw, height=1.15 + 0.36 * len(shown))


def _draw_curves(series: Mapping[str, Sequence[Sequence[float]]], across: str, axes: Axes) -> None:
    others = itertools.cycle(_OTHER_COLOURS)
    key = {}
    for name, points in series.items():
        x, y = _thinned(np.array(points, dtype=float), _POINTS // len(series)).T
        style = _SIDES.get(name) or {"color": next(others), "linewidth": 1.3}
        (key[short(name, 20)],) = axes.plot(x, y, marker="o" if len(x) == 1 else "", **style)
    named = dict(itertools.islice(key.items(), _NAMED_SERIES))
    legend(axes, named, columns=3 if max(map(len, named)) <= 10 else 2)
    axes.set_xlabel(short(across))
    axes.grid(axis="y")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))


def _thinned(points: NDArray[np.float64], limit: int) -> NDArray[np.float64]:
    """About `limit` points. Each stretch keeps its lowest and its highest, so that no spike is lost."""
    if len(points) <= limit:
        return points
    heights = points[:, 1]
    kept = {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), limit // 2):
        kept.update(stretch[[heights[stretch].argmin(), heights[stretch].argmax()]].tolist())
    return points[sorted(kept)]


def _draw_layers(layers: Sequence[Mapping[str, Any]], axes: Axes) -> None:
    values = [_number(layer[key]) for layer in layers for key in ("error", "floor", "tolerance")]
    drawable = [value for value in values if 0 < value < math.inf] or [1e-7]
    low, high = max(min(drawable), 1e-45) / 5, min(max(drawable), 1e38) * 5
    marks: dict[str, dict[str, Any]] = {
        "error": {"marker": "o", "color": REFERENCE},
        "error, too large": {"marker": "D", "color": BAD},
        "rounding floor": {"marker": "x", "color": MUTED},
        "tolerance": {"marker": "|", "color": INK, "markersize": 10, "markeredgewidth": 1.6},
    }
    axes.set_xscale("log")
    for row, layer in enumerate(layers):
        error = _number(layer["error"])
        kind = "error, too large" if _excess(layer) > 1 else "error"
        # A log scale has no place for 0 or NaN: they sit at its ends, and the name says so.
        remark = " (no error)" if error == 0 else " (not finite)" if error == math.inf else ""
        name = short(layer["name"], 48 - len(remark)) + remark
        axes.text(0, row - 0.24, name, fontsize=10, transform=axes.get_yaxis_transform())
        axes.axhline(row, color=MUTED, linewidth=0.3)
        for mark, value in (("rounding floor", layer["floor"]), ("tolerance", layer["tolerance"]), (kind, error)):
            axes.plot(min(max(_number(value), low), high), row, clip_on=False, **marks[mark])
    axes.set(xlim=(low, high), ylim=(len(layers) - 0.6, -0.75), yticks=[], xlabel="relative error")
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0e}".replace("e-0", "e-")))
    legend(axes, {name: Line2D([], [], linestyle="", **style) for name, style in marks.items()}, columns=2)


def _excess(layer: Mapping[str, Any]) -> float:
    error, tolerance = _number(layer["error"]), _number(layer["tolerance"])
    if error in (0, math.inf):
        return error
    return error / tolerance if tolerance > 0 else math.inf


def _number(value: float | None) -> float:
    return math.inf if value is None or math.isnan(value) else float(value)


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:,.5g}".replace("e-0", "e-")
