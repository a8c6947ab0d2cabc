"""The shell that every page shares: one file, no script and no request."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import samerun
from samerun._driver.report.text import code_spans, visible


def render(template: str, **context: Any) -> str:
    """Fill a template that extends base.html, which needs `verdict` and `conclusion`."""
    environment = Environment(
        loader=PackageLoader(str(__package__)),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_shown,
    )
    environment.filters["prose"] = _prose
    return environment.get_template(template).render(version=samerun.__version__, **context)


def _shown(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _prose(text: str) -> Markup:
    """A sentence, with what stands between backticks set as code."""
    pieces = code_spans(visible(text))
    return Markup().join(Markup("<code>{}</code>").format(piece) if is_code else piece for piece, is_code in pieces)
