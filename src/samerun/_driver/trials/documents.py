"""JSON and JSON Lines as scripts and pandas write them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun._core.errors import SamerunError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_BETWEEN = re.compile(r"[\s,]*")


def documents(file: Path, text: str, notes: list[str]) -> Iterator[Any]:
    """The one document of a JSON file, or the many of JSON Lines. A last line that is cut off is told in `notes`."""
    decoder, at = json.JSONDecoder(), 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        try:
            document, end = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            rest = text[gap.end() :].rstrip()
            if at and "\n" not in rest and rest.count("{") > rest.count("}"):
                notes.append(cut_off(text.count("\n", 0, gap.end()) + 1))
                return
            raise SamerunError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise SamerunError(f"{file} is nested too deeply, or has too long a number.") from None
        at = end
        yield document


def cut_off(line: int) -> str:
    return f"Line {line} is cut off, and was left out."


def frame_rows(document: Any) -> list[dict[str, Any]] | None:
    """The rows, if `document` is a pandas frame in one of the layouts of `to_json`."""
    if not isinstance(document, dict) or not document:
        return None
    if isinstance(data := document.get("data"), list):
        columns = document.get("columns")
        if isinstance(columns, list) and all(isinstance(row, list) for row in data):
            return [dict(zip(map(str, columns), row, strict=False)) for row in data]
        if "schema" in document and all(isinstance(row, dict) for row in data):
            return data
    if not all(isinstance(inner, dict) for inner in document.values()):
        return None
    if all(key.isdecimal() for key in document):
        return list(document.values())
    index = next(iter(document.values())).keys()
    if index and all(key.isdecimal() for key in index) and all(inner.keys() == index for inner in document.values()):
        return [{name: column[key] for name, column in document.items()} for key in index]
    return None
