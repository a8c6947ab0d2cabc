"""Route `open` and the `os` functions through the overlay. shutil, pathlib, glob and the rest are built on them."""

import errno
import functools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from os.path import join
from typing import Any

from samerun._agent.hooks.intercept import Call, Handler, Layer, intercept
from samerun._agent.sandbox import downloads, real
from samerun._agent.sandbox.overlay import Overlay
from samerun._agent.sandbox.view import Place

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_TMPFILE = getattr(os, "O_TMPFILE", -1)

_READERS = ("stat", "access", "statvfs", "pathconf", "getxattr", "listxattr", "chdir")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_CREATORS = ("mkdir", "mkfifo", "mknod")


class Entry:
    """An `os.DirEntry`, which Python code cannot construct."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class Listing(Iterator[Entry]):
    def __init__(self, given: Any, folder: str, names: Iterable[Any]) -> None:
        self._entries: Iterator[Entry] = (
            Entry(name, name if isinstance(given, int) else join(given, name), f"{folder}/{os.fsdecode(name)}")  # noqa: PTH118
            for name in names
        )

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def install(overlay: Overlay) -> None:
    for name, handler in handlers(overlay).items():
        intercept(f"os:{name}", Layer.SANDBOX, handler)
    intercept("builtins:open", Layer.SANDBOX, functools.partial(open_file, overlay, 6))


def handlers(overlay: Overlay) -> dict[str, Handler]:
    """By the name of the function in `os`."""
    table: dict[str, Handler] = {
        **dict.fromkeys(_READERS, functools.partial(_read, follow=True)),
        **dict.fromkeys(("lstat", "readlink"), functools.partial(_read, follow=False)),
        **dict.fromkeys(_CHANGERS, functools.partial(_change, follow=True)),
        **dict.fromkeys(("lchown", "lchmod", "lchflags"), functools.partial(_change, follow=False)),
        **dict.fromkeys(_CREATORS, _create),
        **dict.fromkeys(("remove", "unlink"), _unlink),
        **dict.fromkeys(("rename", "replace"), _rename),
        **dict.fromkeys(("getcwd", "getcwdb"), _getcwd),
        "access": _access,
        "link": _link,
        "listdir": _listdir,
        "open": _open,
        "rmdir": _rmdir,
        "scandir": _scandir,
        "symlink": _symlink,
    }
    return {name: functools.partial(handler, overlay) for name, handler in table.items() if hasattr(os, name)}


def open_file(overlay: Overlay, opener_position: int, call: Call, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Through an opener, so that the file keeps the name that the script gave."""
    if len(args) > opener_position:
        args, kwargs["opener"] = args[:opener_position], args[opener_position]
    if kwargs.get("opener") is None and not isinstance(file, int):
        kwargs["opener"] = lambda path, flags: _open(overlay, real.open_descriptor, path, flags, 0o666)
    return call(file, *args, **kwargs)


class _Naming:
    """Errors name the path that the script gave, not the one in the overlay."""

    def __init__(self, *paths: Any) -> None:
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError):
            for attribute, path in zip(("filename", "filename2"), self._paths, strict=False):
                setattr(error, attribute, os.fspath(path) if isinstance(path, os.PathLike) else path)


def _redirect(
    overlay: Overlay, choose: Callable[[Place], str], follow: bool, call: Call, path: Any, args: Any, kwargs: Any
) -> Any:
    if isinstance(path, int):
        return call(path, *args, **kwargs)
    with _Naming(path):
        place = overlay.locate(path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follow))
        chosen = choose(place)
        return call(os.fsencode(chosen) if isinstance(os.fspath(path), bytes) else chosen, *args, **kwargs)


def _read(overlay: Overlay, call: Call, path: Any, *args: Any, follow: bool, **kwargs: Any) -> Any:
    if overlay.is_unchanged(path):
        return call(path, *args, **kwargs)
    return _redirect(overlay, overlay.source, follow, call, path, args, kwargs)


def _access(overlay: Overlay, call: Call, path: Any, mode: int, **kwargs: Any) -> Any:
    try:
        return _read(overlay, call, path, mode, follow=True, **kwargs) or (
            bool(mode & os.W_OK)
            and _read(overlay, call, path, mode & ~os.W_OK, follow=True, **kwargs)
            and real.may_write(overlay.source(overlay.locate(path, kwargs.get("dir_fd"))))
        )
    except OSError:
        return False


def _change(overlay: Overlay, call: Call, path: Any, *args: Any, follow: bool, **kwargs: Any) -> Any:
    return _redirect(overlay, functools.partial(_existing, overlay), follow, call, path, args, kwargs)


def _existing(overlay: Overlay, place: Place) -> str:
    return overlay.to_change(place) if place.mode else overlay.source(place)


def _create(overlay: Overlay, call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    return _redirect(overlay, overlay.to_create, False, call, path, args, kwargs)


def _open(overlay: Overlay, call: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    if not flags & WRITING and overlay.is_unchanged(path):
        return call(path, flags, mode, dir_fd=dir_fd)
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    with _Naming(path):
        place = overlay.locate(path, dir_fd, follow=not (exclusive or flags & os.O_NOFOLLOW))
        if exclusive:
            chosen = overlay.to_create(place)
        elif not flags & WRITING or not (place.mode or flags & os.O_CREAT):
            chosen = overlay.source(place)
        elif flags & _TMPFILE == _TMPFILE:
            chosen = overlay.to_change(place)
        else:
            chosen = overlay.to_write(place, keep_contents=not flags & os.O_TRUNC)
        if flags & os.O_CREAT and not place.mode:
            downloads.note(overlay, place.path, finished=False)
        return call(chosen, flags, mode)


def _unlink(overlay: Overlay, call: Call, path: Any, *, dir_fd: int | None = None) -> None:
    with _Naming(path):
        place = overlay.locate(path, dir_fd, follow=False)
        if place.is_folder:
            raise real.error(errno.EISDIR, path)
        overlay.remove(place)


def _rmdir(overlay: Overlay, call: Call, path: Any, *, dir_fd: int | None = None) -> None:
    with _Naming(path):
        place = overlay.locate(path, dir_fd, follow=False)
        if place.mode and not place.is_folder:
            raise real.error(errno.ENOTDIR, path)
        overlay.remove(place)


def _rename(
    overlay: Overlay, call: Call, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    with _Naming(src, dst):
        source, target = overlay.locate(src, src_dir_fd, follow=False), overlay.locate(dst, dst_dir_fd, follow=False)
        overlay.rename(source, target)
        downloads.note(overlay, target.path)


def _link(overlay: Overlay, call: Call, src: Any, dst: Any, **kwargs: Any) -> None:
    with _Naming(src, dst):
        source = overlay.locate(src, kwargs.pop("src_dir_fd", None), kwargs.get("follow_symlinks", True))
        place = overlay.locate(dst, kwargs.pop("dst_dir_fd", None), follow=False)
        # A link to the user's own file would be a way to write it.
        target, linked = overlay.to_create(place), _existing(overlay, source)
        try:
            call(linked, target, **kwargs)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # The sandbox has put them on two mounts.
            real.copy_file(linked, target)
        downloads.note(overlay, place.path)


def _symlink(
    overlay: Overlay, call: Call, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
) -> None:
    with _Naming(src, dst):
        place = overlay.locate(dst, dir_fd, follow=False)
        call(src, overlay.to_create(place))
        downloads.note(overlay, place.path)


def _getcwd(overlay: Overlay, call: Call) -> Any:
    path = call()
    seen = overlay.as_seen(os.fsdecode(path))
    return os.fsencode(seen) if isinstance(path, bytes) else seen


def _listdir(overlay: Overlay, call: Call, path: Any = None) -> Any:
    if overlay.is_unchanged(path):
        return call(path)
    with _Naming(path):
        return _names(overlay, _folder(overlay, path), path)


def _scandir(overlay: Overlay, call: Call, path: Any = None) -> Any:
    given = "." if path is None else path
    if overlay.is_unchanged(path):
        return call(given)
    with _Naming(path):
        place = _folder(overlay, path)
        if place.lower_mode and not place.upper_mode and real.same(given, place.path):
            return call(given)
        return Listing(given, place.path, _names(overlay, place, path))


def _folder(overlay: Overlay, path: Any) -> Place:
    if isinstance(path, int):
        return overlay.locate(".", path)
    return overlay.locate("." if path is None else path)


def _names(overlay: Overlay, place: Place, given: Any) -> list[Any]:
    names = overlay.names(place)
    as_bytes = isinstance(given, bytes | os.PathLike) and isinstance(os.fspath(given), bytes)
    return [os.fsencode(name) for name in names] if as_bytes else names
