"""One of the user's files as a syntax tree, and edits to it that leave every other byte alone."""

import ast
import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Not `str.splitlines`, which also breaks at characters where Python does not.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class NoEdit(Exception):
    """The message says why this source cannot be edited, as the end of a sentence."""


class Edit(NamedTuple):
    """Puts `text` in place of the characters from `start` to `end` of the file as it is on disk."""

    path: Path
    start: int
    end: int
    text: str


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = path.read_bytes()
            # As Python does, since the encoding may be declared in a file whose lines end in a lone CR.
            head = io.BytesIO(self.content.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
            self._encoding = tokenize.detect_encoding(head.readline)[0]
            self.text = self.content.decode(self._encoding)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(self.text)
        except (OSError, SyntaxError, ValueError) as error:
            raise NoEdit(f"{path.name} cannot be read as Python") from error
        self._lines: list[str] = _LINE.findall(self.text)
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def edited(self, edits: Iterable[Edit]) -> bytes:
        pieces, position = [], 0
        for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end)):
            if edit.start < position:
                raise NoEdit("its edit overlaps another")
            pieces += [self.text[position : edit.start], edit.text]
            position = edit.end
        return "".join([*pieces, self.text[position:]]).encode(self._encoding)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def statement_at(self, line: int) -> ast.stmt:
        """The innermost one."""
        around = [n for n in ast.walk(self.tree) if isinstance(n, ast.stmt) and n.lineno <= line <= _last_line(n)]
        if not around:
            raise NoEdit(f"{self.path.name} has no code at line {line}")
        return around[-1]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block_of(statement)
        return block[block.index(statement) + 1 :]

    def code(self, node: ast.expr) -> str:
        return self.text[slice(*self._span(node))]

    def replace(self, node: ast.expr, text: str) -> Edit:
        return Edit(self.path, *self._span(node), text)

    def rename_attribute(self, node: ast.Attribute, name: str) -> Edit:
        end = self._span(node)[1]
        return Edit(self.path, end - len(node.attr), end, name)

    def add_keyword(self, call: ast.Call, text: str) -> Edit:
        """First among the keywords, or else before the closing bracket: any other argument may be in brackets."""
        if call.keywords:
            start = self._span(call.keywords[0])[0]
            return Edit(self.path, start, start, f"{text}, ")
        close = self._span(call)[1] - 1
        last = self._span(call.args[-1])[1] if call.args else close
        between = re.sub(r"#[^\r\n]*", "", self.text[last:close])
        position = close if ")" in between else last
        has_comma = not call.args or (position == close and "," in between)
        return Edit(self.path, position, position, text if has_comma else f", {text}")

    def before(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        """`lines` have no indentation or ending of their own. Each leading tab is one further level."""
        self._require_own_lines(statement)
        start = self._starts[self._first_line(statement) - 1]
        return Edit(self.path, start, start, self._laid_out(statement, lines))

    def after(self, statement: ast.stmt, lines: Sequence[str]) -> Edit:
        self._require_own_lines(statement)
        end = self._starts[_last_line(statement)]
        gap = "" if self.text[:end].endswith(("\n", "\r")) else self._newline(statement)
        return Edit(self.path, end, end, gap + self._laid_out(statement, lines))

    def cut(self, statement: ast.stmt) -> tuple[Edit, list[str]]:
        """The edit that removes a statement with its comments, and its lines, to put in elsewhere."""
        self._require_own_lines(statement)
        if any(isinstance(node, ast.Constant) and "\n" in self.code(node) for node in ast.walk(statement)):
            raise NoEdit("moving the statement would change a string of several lines")
        first, last = self._first_line(statement) - 1, _last_line(statement)
        lines = [line.rstrip("\r\n").removeprefix(self._indent(statement)) for line in self._lines[first:last]]
        return Edit(self.path, self._starts[first], self._starts[last], ""), lines

    def _laid_out(self, beside: ast.stmt, lines: Sequence[str]) -> str:
        indent, newline = self._indent(beside), self._newline(beside)
        bodies = (node.body[0] for node in self.tree.body if isinstance(node, _COMPOUND))
        level = next(filter(None, map(self._indent, bodies)), "    ")
        nested = (re.sub(r"^\t+", lambda tabs: level * len(tabs[0]), line) for line in lines)
        return "".join((indent + line if line else "") + newline for line in nested)

    def _first_line(self, statement: ast.stmt) -> int:
        """The comments just above a statement belong to it, unless they head the file."""
        first = line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        block = self.block_of(statement)
        floor = _last_line(block[block.index(statement) - 1]) if block[0] is not statement else 0
        while line - 1 > floor and self._lines[line - 2].startswith(self._indent(statement) + "#"):
            line -= 1
        return first if line <= 2 else line

    def _indent(self, statement: ast.stmt) -> str:
        line = self._lines[statement.lineno - 1].lstrip("\f")
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _newline(self, statement: ast.stmt) -> str:
        ends = (line[len(line.rstrip("\r\n")) :] for line in reversed(self._lines[: statement.lineno]))
        return next(filter(None, ends), "\n")

    def _require_own_lines(self, statement: ast.stmt) -> None:
        start, end = self._span(statement)
        ahead = self.text[self._starts[statement.lineno - 1] : start].strip()
        behind = self.text[end : self._starts[_last_line(statement)]].strip(" \t\r\n;")
        is_elif = self.text.startswith("elif", start) and isinstance(statement, ast.If)
        if ahead or is_elif or (behind and not behind.startswith("#")):
            raise NoEdit(f"{self.path.name}:{statement.lineno} holds more than one statement")

    def _span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        return self._offset(node.lineno, node.col_offset), self._offset(_last_line(node), node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        """Columns count UTF-8 bytes, whatever the file's encoding."""
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


_COMPOUND = (ast.FunctionDef, ast.ClassDef, ast.For, ast.While, ast.If, ast.With)


def _last_line(node: ast.expr | ast.stmt | ast.keyword) -> int:
    return node.end_lineno or node.lineno
