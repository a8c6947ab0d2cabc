"""Find the user's own lines on the call stack, and the libraries' lines that they lead to."""

import functools
import itertools
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from samerun._agent import distributions, frameworks
from samerun._core.findings import LibraryLine

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# By name too, since any of these may be an editable install.
_FRAMEWORKS = ("numpy", "torch", *frameworks.every(lambda one: one.packages))
# They stand between a caller and the code that matters. torch is under every line.
_PASSING_ON = ("torch", "numpy", "samerun", "tqdm", "rich", "wrapt", "decorator", "typing_extensions")
_DEPTH = 4
_MOST_LIBRARY_FILES = 6
_MOST_FRAMES = 8192


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    column: int | None = None
    end_column: int | None = None

    @property
    def inside(self) -> tuple[LibraryLine, ...]:
        """The lines of libraries that it was running. They are no part of what identifies a frame."""
        return getattr(self, "_inside", ())


class _Leading(Frame):
    _inside: tuple[LibraryLine, ...]


# Innermost first.
Stack = tuple[Frame, ...]

_is_users: dict[str, bool] = {}
_libraries: dict[str, tuple[str, str] | tuple[()]] = {}
# By the code's id and the instruction, since hashing code takes as long as it is. The code is kept, so its id holds.
_frames: dict[tuple[int, int], tuple[CodeType, Frame]] = {}


def user_stack(skip_constructors_of: object = None) -> Stack:
    """The innermost few frames that are in the user's code."""
    found: list[Frame] = []
    # By file, its innermost line.
    inside: dict[str, LibraryLine] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        known = _is_users.get(file)
        if known or (known is None and is_users(frame)):
            if not _constructs(frame, skip_constructors_of):
                found.append(_described(frame))
                if len(found) == _DEPTH:
                    break
        elif not found and file not in inside:
            if (library := _libraries.get(file)) is None:
                library = _library_of(file, frame.f_globals.get("__name__") or "")
            if library and not _constructs(frame, skip_constructors_of):
                inside[file] = (*library, file, frame.f_lineno or 0, frame.f_code.co_name)
        frame = frame.f_back
    if found and inside:
        found[0] = _leading(found[0], tuple(inside.values()))
    return tuple(found)


def leading_into(stack: Stack, function: object) -> Stack:
    """As if it had been taken on the first line of `function`, where that is a library's."""
    code, module = getattr(function, "__code__", None), getattr(function, "__module__", None) or ""
    if not stack or code is None or is_users_file(code.co_filename, module):
        return stack
    if not (library := _library_of(code.co_filename, module)):
        return stack
    line = (*library, code.co_filename, code.co_firstlineno, code.co_name)
    return _leading(stack[0], (line, *stack[0].inside)), *stack[1:]


def _leading(frame: Frame, inside: tuple[LibraryLine, ...]) -> Frame:
    leading = _Leading(*frame)
    # The outermost says who runs the loop.
    leading._inside = inside[: _MOST_LIBRARY_FILES - 1] + inside[_MOST_LIBRARY_FILES - 1 :][-1:]
    return leading


def _library_of(file: str, module: str) -> tuple[str, str] | tuple[()]:
    package = module.partition(".")[0]
    is_passed = package in _PASSING_ON or file.startswith("<") or is_standard_library(file)
    library = _libraries[file] = () if is_passed else distributions.of_package(package) or ()
    return library


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    known = _is_users.get(file)
    if known is None:
        known = _is_users[file] = is_users_file(file, frame.f_globals.get("__name__") or "")
    return known


def is_a_librarys(frame: FrameType) -> bool:
    """Of an installed package that is not torch, a framework or samerun."""
    return _is_a_librarys(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")


@functools.cache
def _is_a_librarys(file: str, module: str) -> bool:
    return is_installed(file) and module.partition(".")[0] not in (*_FRAMEWORKS, "samerun")


@functools.cache
def is_standard_library(file: str) -> bool:
    path = Path(file)
    return file.startswith("<frozen") or (path.is_relative_to(_STANDARD_LIBRARY) and not is_installed(file))


@functools.cache
def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts) or distributions.is_listed(file)


def is_users_file(file: str, module: str) -> bool:
    package = module.partition(".")[0]
    if file.startswith("<") or is_standard_library(file) or package in _FRAMEWORKS:
        return False
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "_demo")
    if not is_installed(file):
        return True
    # An installed package is the user's when it is what they asked to run.
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    return package in ("__main__", "__mp_main__") or (spec is not None and spec.name.partition(".")[0] == package)


def _constructs(frame: FrameType, instance: object) -> bool:
    code = frame.f_code
    if instance is None or code.co_name != "__init__" or not code.co_argcount:
        return False
    return frame.f_locals.get(code.co_varnames[0]) is instance


def _described(frame: FrameType) -> Frame:
    code = frame.f_code
    key = id(code), frame.f_lasti
    known = _frames.get(key)
    if known is None:
        if len(_frames) >= _MOST_FRAMES:
            _frames.clear()
        known = _frames[key] = code, _describe(code, frame.f_lasti, frame.f_lineno)
    return known[1]


def _describe(code: CodeType, instruction: int, line: int | None) -> Frame:
    column = end_column = None
    if hasattr(code, "co_positions"):
        first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None), (None,) * 4)
        if first == line:
            column, end_column = start, end if last == first else None
    return Frame(str(Path(code.co_filename).absolute()), line or code.co_firstlineno, code.co_name, column, end_column)
