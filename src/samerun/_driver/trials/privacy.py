"""Take the secrets out of a run that has ended, and close its files to other users."""

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from samerun._core.secrets import Secrets, Span, masked
from samerun._driver.text import decode, rewrite
from samerun._driver.trials.folders import Record, RunFolder

_SEALED = "sealed"
_BLOCK, _SMALL = 1 << 20, 1 << 16
_SETTINGS = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt", ".log", ".csv", ".md", ".sh", ".env")
_LARGEST_SETTINGS = 10_000_000
_SHORTEST_ECHO = 6
_DECIMAL = re.compile(r"(?<![\w.])[-+]?\d{1,20}[.,]\d{1,20}(?:e[-+]?\d{1,3})?(?![\w.])")
_DECIMAL_REACH = 50
_THEN_A_NUMBER = r"""(?!["']?[ :=]{1,40}["']?[-+]?\.?\d)"""
_LONG_NUMBER = b"1234567890123456"


class Hider:
    """Hides what looks like a secret, and wherever they are echoed, those of the commands and the environment.

    Metrics are read from what it leaves, so it never touches a decimal number, as in `token_acc: 0.8431234567`, nor
    a word that labels a number, as `accuracy` does after `--key accuracy`.
    """

    def __init__(self, texts: Iterable[str], templates: Iterable[bytes] = ()) -> None:
        self._secrets = Secrets()
        assignments = (f"{name}={shlex.quote(value)}" for name, value in os.environ.items())
        every = (*texts, *map(decode, templates), *assignments)
        values = {text[start:end] for text in every for start, end in self._named_spans(text)}
        values = {value.replace("'\"'\"'", "'") for value in values if not os.path.exists(value)}  # noqa: PTH110
        self._values = sorted(value for value in values if len(value) >= _SHORTEST_ECHO)

    def text(self, text: str) -> str:
        return masked(text, [*self._named_spans(text), *self._echoes(text, self._values)])

    def record(self, record: Record) -> Record:
        crash = record.crash and self.text(record.crash)
        return msgspec.structs.replace(record, command=self.text(record.command), crash=crash)

    def log(self, file: Path) -> None:
        """It may have gigabytes, and seldom a secret."""
        if not any(self._block(block) is not block for block in _blocks(file)):
            return
        partial = file.with_name(f"{file.name}.partial")
        with partial.open("wb") as stream:
            stream.writelines(map(self._block, _blocks(file)))
        partial.replace(file)

    def output(self, file: Path) -> None:
        """A script may save its arguments. All else in its files stays, since a vocabulary is full of `token`s."""
        text = os.fsdecode(file.read_bytes())
        if present := [value for value in self._values if value in text]:
            named = [span for span in self._named_spans(text) if text[slice(*span)] in present]
            echoed = self._echoes(text, [value for value in present if not _is_a_word(value)])
            if (hidden := masked(text, [*named, *echoed])) != text:
                file.write_bytes(os.fsencode(hidden))

    def _block(self, block: bytes) -> bytes:
        """The same object, if there is nothing to hide."""
        text = os.fsdecode(block)
        if len(block) > _SMALL and not any(value in text for value in self._values):
            sample = _lines_of_each_form(block)
            if len(sample) < len(block) and not self._named_spans(os.fsdecode(sample)):
                return block
        return block if (hidden := self.text(text)) == text else os.fsencode(hidden)

    def _named_spans(self, text: str) -> list[Span]:
        return [span for span in self._secrets.spans(text) if not _is_in_a_decimal(text, span)]

    def _echoes(self, text: str, values: list[str]) -> Iterator[Span]:
        for value in values:
            pattern = re.escape(value) + _THEN_A_NUMBER * _is_a_word(value)
            spans = (match.span() for match in re.finditer(pattern, text))
            yield from (span for span in spans if not _is_in_a_decimal(text, span))


def is_sealed(folder: RunFolder) -> bool:
    return (folder.path / _SEALED).exists()


def seal(folder: RunFolder, hider: Hider) -> None:
    """Once for each folder. A job that is still running in it stops, and stores nothing."""
    if is_sealed(folder) or not folder.path.is_dir():
        return
    folder.revoke_claim()
    for job in folder.slurm.glob("*.pkl"):
        job.unlink(missing_ok=True)
    for log in (*folder.log_files(), *filter(Path.is_file, folder.slurm.glob("*"))):
        with contextlib.suppress(FileNotFoundError):
            hider.log(log)
    if (record := folder.load()) and hider.record(record) != record:
        folder.save(hider.record(record))
    templates = {copy.read_bytes() for copy in folder.path.glob("template-*")}
    for path, size in _closed_files(folder.path):
        with contextlib.suppress(OSError):
            # The overlay has copies of the templates too.
            if any(len(template) == size for template in templates) and (content := path.read_bytes()) in templates:
                path.write_bytes(rewrite(content, hider.text))
            elif path.suffix in _SETTINGS and size < _LARGEST_SETTINGS and path.parent != folder.path:
                hider.output(path)
    (folder.path / _SEALED).touch(0o600)


def _closed_files(top: Path) -> Iterator[tuple[Path, int]]:
    """Close all below `top` to other users, and give each file with its size."""
    for parent, folders, files in os.walk(top):
        for path in (Path(parent, name) for name in (".", *folders, *files)):
            try:
                status = path.lstat()
            except OSError:
                continue
            # A file with a second link is also one of the user's own.
            is_own_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if is_own_file or stat.S_ISDIR(status.st_mode):
                with contextlib.suppress(OSError):
                    path.chmod(stat.S_IMODE(status.st_mode) & 0o700)
            if is_own_file:
                yield path, status.st_size


def _is_a_word(value: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_/ -]+(?:\d{1,2}[A-Za-z_/ -]*)?", value))


def _is_in_a_decimal(text: str, span: Span) -> bool:
    numbers = _DECIMAL.finditer(text, max(0, span[0] - _DECIMAL_REACH), span[0] + _DECIMAL_REACH)
    # A span may run on over what follows the number with no space, as in `a=0.5,b=0.6`.
    return any(
        number.start() <= span[0] < number.end() and (span[1] <= number.end() or text[number.end()] in ",;%)")
        for number in numbers
    )


def _blocks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            block += stream.readline(_BLOCK)
            if block.rfind(b"-----BEGIN") > block.rfind(b"-----END"):
                block += stream.read(_SMALL) + stream.readline(_BLOCK)
            yield block


def _lines_of_each_form(block: bytes) -> bytes:
    """Most of a log's lines differ only in their digits. One of each form, and again with long numbers."""
    import numpy as np

    block = block.replace(b"\r", b"\n")
    zeroed = np.frombuffer(block.translate(bytes.maketrans(b"123456789", b"0" * 9)), np.uint8)
    is_digit = zeroed == ord("0")
    forms = zeroed[~(is_digit & np.concatenate([[False], is_digit[:-1]]))].tobytes()
    examples = dict(zip(forms.split(b"\n"), block.split(b"\n"), strict=True))
    return b"\n".join([*examples.values(), b"\n".join(examples).replace(b"0", _LONG_NUMBER)])
