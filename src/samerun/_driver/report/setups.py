"""What differs between the setups, as every format shows it."""

from samerun._core.findings import Result, SetupDifference

CAPTION = "What differs between the setups"
HEADINGS = ("", "reference", "candidate")
_MOST_ROWS = 12
_MOST_NAMED = 8

Row = tuple[str, str, str]


def rows(result: Result) -> tuple[list[Row], list[Row]]:
    """Those that are always shown, and the rest."""
    listed = [(one.name, _value(one, one.reference), _value(one, one.candidate)) for one in result.setup_differences]
    # A last line that stood for one row would save nothing.
    cut = _MOST_ROWS if len(listed) > _MOST_ROWS + 1 else len(listed)
    return listed[:cut], listed[cut:]


def summary(rest: list[Row]) -> str:
    names = ", ".join(name for name, _, _ in rest[:_MOST_NAMED]) + ", ..." * (len(rest) > _MOST_NAMED)
    return f"{len(rest):,} more: {names}"


def _value(difference: SetupDifference, value: str | None) -> str:
    return value if value is not None else "not installed" if difference.kind == "package" else "not set"
