"""Turn a matplotlib figure into inline SVG that follows the page's theme and reads on a phone."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import matplotlib
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from samerun._driver.report.text import one_line

# Draw with these. In lines and text, each becomes the variable of its name in page.css.
INK = "#1f2328"
MUTED = "#59636e"
RULE = "#d1d9e0"
REFERENCE = "#2f7fd6"
CANDIDATE = "#e07b1a"
BAD = "#e0443e"
_VARIABLES = {INK: "ink", MUTED: "muted", RULE: "rule", REFERENCE: "reference", CANDIDATE: "candidate", BAD: "bad"}

# About a phone's width, so that the text is never scaled down far.
_WIDTH_INCHES = 4.6
_STYLE: dict[Any, Any] = {
    "font.size": 11,
    "text.color": INK,
    # A name with dollar signs is not a formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    # The same result gives the same page.
    "svg.hashsalt": "samerun",
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": RULE,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 10,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("color", RULE), ("labelcolor", MUTED))},
}


@dataclass(frozen=True)
class Picture:
    """The caption says how to read the picture, and stands in for it in a screen reader."""

    title: str
    caption: str
    svg: Markup


def picture(title: str, caption: str, draw: Callable[[Axes], None], height: float = 2.6) -> Picture:
    """Call `draw` on fresh axes, `height` inches tall. Pass users' text through `short` first."""
    # Start from matplotlib's defaults: the user's matplotlibrc may ask for LaTeX, or for images in other files.
    with matplotlib.style.context("default"), matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        draw(figure.add_subplot())
        drawn = io.StringIO()
        figure.savefig(drawn, format="svg", transparent=True, metadata={"Date": None})
    return Picture(title, caption, _inline(drawn.getvalue(), one_line(f"{title}. {caption}")))


def legend(axes: Axes, entries: dict[str, Any], columns: int = 3) -> None:
    """A key above the axes, where it hides nothing."""
    axes.figure.legend(list(entries.values()), list(entries), loc="outside upper left", ncols=columns)


def short(text: object, length: int = 44) -> str:
    """The end of a long name, which is the part that tells layers apart."""
    shown = one_line(str(text))
    return shown if len(shown) <= length else "…" + shown[1 - length :]


def _inline(svg: str, description: str) -> Markup:
    root = ElementTree.fromstring(svg)
    for parent in list(root.iter()):
        parent.tag = parent.tag.rpartition("}")[2]
        parent[:] = [child for child in parent if not child.tag.endswith(("}metadata", "}style"))]
        attributes = {name.rpartition("}")[2]: value for name, value in parent.attrib.items()}
        # Groups have the same ids in every figure, and nothing refers to them.
        if parent.tag == "g":
            attributes.pop("id", None)
        if "style" in attributes:
            attributes["style"] = re.sub("#[0-9a-f]{6}", _themed, attributes["style"])
        parent.attrib = attributes
    del root.attrib["width"], root.attrib["height"]
    root.attrib.update({"role": "img", "aria-label": description})
    # Serialising escapes all text and attributes.
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _themed(colour: re.Match[str]) -> str:
    return f"var(--{_VARIABLES[colour[0]]})" if colour[0] in _VARIABLES else colour[0]
