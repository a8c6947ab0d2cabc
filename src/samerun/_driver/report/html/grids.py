"""Pictures with a row per rank or epoch, in which repeats show as stripes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from samerun._driver.report.html.drawing import CANDIDATE, REFERENCE, Picture, legend, picture, short
from samerun._driver.text import count

_ROWS = 64
_COLUMNS = 256
_LABELLED_ROWS = 12
_EPOCHS = 6
_ORDER_COLUMNS = 64


def draws(evidence: Mapping[str, Any]) -> Iterator[Picture]:
    values = _matrix(evidence["rows"])
    if values.size:
        colours = _tinted(REFERENCE, np.where(np.isnan(values), 0, 0.12 + 0.88 * values.clip(0, 1)))
        caption = "One row per rank; a stronger colour is a larger number. Ranks that share noise have equal rows."
        yield _grid("Random numbers by rank", caption + _left_out(evidence), colours, _ranks(evidence), "draw")


def samples_by_rank(evidence: Mapping[str, Any]) -> Iterator[Picture]:
    ids = _matrix(evidence["rows"])
    if not ids.size:
        return
    holders = Counter(sample for row in evidence["rows"] for sample in set(row))
    shared = [sample for sample, ranks in holders.items() if ranks > 1]
    strength = np.where(np.isnan(ids), 0, 0.45 + 0.55 * _scattered(ids))
    colours = np.where(np.isin(ids, shared)[..., None], _tinted(CANDIDATE, strength), _tinted(REFERENCE, strength))
    total = f", of {evidence['total']:,} in all" if evidence.get("total") else ""
    caption = (
        f"Each rank's first samples, in the order seen: {count(len(holders), 'sample')}{total}. "
        f"{len(shared):,} of them went to more than one rank."
    )
    key = {"on one rank": Patch(color=REFERENCE), "on several ranks": Patch(color=CANDIDATE)}
    yield _grid("Samples by rank", caption + _left_out(evidence), colours, _ranks(evidence), "position", key)


def orders(evidence: Mapping[str, Sequence[Sequence[int]]]) -> Iterator[Picture]:
    rows = {
        f"{short(side, 12)} {number}": order[:_ORDER_COLUMNS]
        for side, epochs in evidence.items()
        for number, order in enumerate((epochs or ())[:_EPOCHS], 1)
    }
    ids = _matrix(list(rows.values()))
    if ids.size:
        colours = colormaps["viridis"](_scattered(ids))
        caption = "One row per epoch, and a colour for each sample. Epochs in the same order have equal rows."
        yield _grid("Order of samples", caption, colours, list(rows), "position in the epoch")


def _grid(
    title: str,
    caption: str,
    colours: NDArray[Any],
    labels: Sequence[str],
    across: str,
    key: dict[str, Patch] | None = None,
) -> Picture:
    rows = len(colours)
    few = rows <= _LABELLED_ROWS

    def draw(axes: Axes) -> None:
        # One pixel per cell, which the browser enlarges: 16,000 rectangles would take megabytes.
        image = np.repeat(colours, 6, axis=0) if few else colours
        if few:
            image[5::6] = 0
        extent = (-0.5, colours.shape[1] - 0.5, rows - 0.5, -0.5)
        axes.imshow(image, aspect="auto", interpolation="none", extent=extent)
        ticks = range(0, min(rows, len(labels)), 1 if few else -(-rows // 8))
        axes.set_yticks(ticks, [labels[row] for row in ticks])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.set_xlabel(across)
        axes.tick_params(axis="y", length=0)
        axes.spines[:].set_visible(False)
        if key:
            legend(axes, key)

    return picture(title, caption, draw, height=(1.0 if key else 0.7) + min(0.28 * rows, 2.8))


def _matrix(rows: Sequence[Sequence[float]]) -> NDArray[np.float64]:
    """Rows of unequal length, padded with NaN."""
    kept = [row[:_COLUMNS] for row in rows[:_ROWS]]
    matrix = np.full((len(kept), max(map(len, kept), default=0)), np.nan)
    for padded, row in zip(matrix, kept, strict=True):
        padded[: len(row)] = np.array(row, dtype=float)
    return matrix


def _scattered(ids: NDArray[np.float64]) -> NDArray[np.float64]:
    """A shade in 0..1 for each id. Steps of the golden ratio keep neighbouring ids apart."""
    return ids * 0.6180339887 % 1


def _tinted(colour: str, strength: NDArray[np.float64]) -> NDArray[np.float64]:
    """Shades made by transparency, which suit a light page and a dark one."""
    colours = np.tile(to_rgba(colour), (*strength.shape, 1))
    colours[..., 3] = strength
    return colours


def _ranks(evidence: Mapping[str, Any]) -> list[str]:
    return [f"rank {short(rank, 8)}" for rank in evidence["ranks"]]


def _left_out(evidence: Mapping[str, Any]) -> str:
    ranks = len(evidence["rows"])
    return f" The first {_ROWS} of {ranks:,} ranks are drawn." if ranks > _ROWS else ""
