"""A notebook's cells, which are on no disk: files while a check runs, and cells again in its report."""

import dataclasses
import linecache
import sys
from pathlib import Path
from types import CodeType

from samerun._core.findings import Coverage, Finding, Location, Related, Result


class Cells:
    """As files, cells have source in tracebacks, and their `# samerun: accept[...]` comments are read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._files: dict[str, str] = {}
        self._labels: dict[str, str] = {}

    def on_disk(self, code: CodeType) -> CodeType:
        """`code`, naming a file that holds its cell. Code from a real file stays as it is."""
        name = code.co_filename
        lines = linecache.getlines(name) if name not in self._files and not Path(name).is_file() else []
        if lines:
            file = self._files[name] = str(self.folder / f"cell-{len(self._files) + 1}.py")
            Path(file).write_text("".join(lines), encoding="utf-8")
            label = self._labels[file] = _label(name)
            # An entry with no time is never checked against the disk.
            linecache.cache[label] = (sum(map(len, lines)), None, lines, label)
        if name not in self._files:
            return code
        inner = tuple(self.on_disk(value) if isinstance(value, CodeType) else value for value in code.co_consts)
        return code.replace(co_filename=self._files[name], co_consts=inner)

    def renamed(self, text: str) -> str:
        for file, label in self._labels.items():
            text = text.replace(file, label).replace(f" {Path(file).name}:", f" {label}:")
        return text

    def located(self, result: Result) -> Result:
        return dataclasses.replace(
            result,
            findings=tuple(map(self._finding, result.findings)),
            checks=tuple(dataclasses.replace(check, reason=self.renamed(check.reason)) for check in result.checks),
            coverage=tuple(map(self._row, result.coverage)),
            notices=tuple(map(self.renamed, result.notices)),
        )

    def _row(self, row: Coverage) -> Coverage:
        return dataclasses.replace(row, extent=self.renamed(row.extent), reason=self.renamed(row.reason))

    def _finding(self, finding: Finding) -> Finding:
        related = [Related(place, other.label) for other in finding.related if (place := self._place(other.location))]
        evidence = {key: self.renamed(v) if isinstance(v, str) else v for key, v in finding.evidence.items()}
        return dataclasses.replace(
            finding,
            message=self.renamed(finding.message),
            location=self._place(finding.location),
            related=tuple(related),
            evidence=evidence,
        )

    def _place(self, location: Location | None) -> Location | None:
        if location is None or Path(location.file).parent != self.folder:
            return location
        # The one other file there is the script that calls the function, which is not the user's.
        label = self._labels.get(location.file)
        return dataclasses.replace(location, file=label) if label else None


def _label(name: str) -> str:
    """Such as "Cell In[3]", as in IPython's tracebacks."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    parts = getattr(getattr(shell, "compile", None), "format_code_name", lambda name: None)(name)
    return " ".join(parts) if parts else name.strip("<>")
