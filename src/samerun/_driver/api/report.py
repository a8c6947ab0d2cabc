"""A result that shows itself: as text in a terminal, and as a page in a notebook."""

import html

from samerun._core.findings import Result
from samerun._driver.report.terminal import to_text

# Where a viewer strips the handler, the frame keeps a fixed height, and scrolls.
_FRAME = (
    '<iframe title="samerun report" sandbox="allow-same-origin" srcdoc="{page}" '
    'style="width: 100%; height: 36rem; border: 0; resize: vertical" '
    "onload=\"this.style.height = (this.contentDocument.documentElement.scrollHeight || 576) + 'px'\"></iframe>"
)


class Report(Result):
    """What `check` found. `verdict` is "same", "different" or "unproven"; `findings` and `coverage` say why."""

    def __repr__(self) -> str:
        return to_text(self).rstrip()

    def to_json(self) -> str:
        """What `--json` writes."""
        from samerun._driver.report.json import to_json

        return to_json(self)

    def to_html(self) -> str:
        """What `--html` writes."""
        from samerun._driver.report.html.result import to_html

        return to_html(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        # Such a frame resolves links against the notebook's address.
        page = self.to_html().replace('href="#finding-', 'href="about:srcdoc#finding-')
        return _FRAME.format(page=html.escape(page))
