"""The file functions as they are without the sandbox. The interception layer leaves samerun's own aliases alone."""

# pathlib would go through the sandbox.
# ruff: noqa: PTH101, PTH102, PTH115, PTH116, PTH211

import contextlib
import errno
import os
import sys
from os import access, chmod, getcwd, link, listdir, lstat, mkdir, readlink, rename, rmdir, stat, symlink, unlink, utime
from os import open as open_descriptor
from stat import S_IMODE, S_ISLNK, S_ISREG

__all__ = ["access", "getcwd", "link", "listdir", "mkdir", "open_descriptor", "readlink", "rename", "rmdir", "unlink"]

_CHUNK = 1 << 20


def error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path) if isinstance(path, os.PathLike) else path)


def status_of(path: str) -> os.stat_result | None:
    try:
        return lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def mode_of(path: str) -> int:
    """0 if there is nothing at `path`."""
    return status.st_mode if (status := status_of(path)) else 0


def may_write(path: str) -> bool:
    """By its permissions, even though the run's namespace has made its file system read-only."""
    if access(path, os.W_OK):
        return True
    from samerun._agent.sandbox.kernel import libc

    try:
        libc.call("access", path, os.W_OK)
    except OSError as refusal:
        # Seatbelt's answer is EPERM.
        return refusal.errno in (errno.EROFS, errno.EPERM)
    return True


def make_folders(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        try:
            mkdir(path)
        except FileNotFoundError:
            make_folders(path.rpartition("/")[0])
            mkdir(path)


def create(path: str) -> None:
    os.close(open_descriptor(path, os.O_WRONLY | os.O_CREAT, 0o600))


def copy_file(source: str, target: str, contents: bool = True) -> None:
    """Copy a file or a symbolic link, with its permissions and times."""
    status = lstat(source)
    if S_ISLNK(status.st_mode):
        symlink(readlink(source), target)
        return
    if not S_ISREG(status.st_mode):
        raise error(errno.EXDEV, source)
    with os.fdopen(open_descriptor(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as writer:
        if contents:
            with os.fdopen(open_descriptor(source, os.O_RDONLY), "rb") as reader:
                while chunk := reader.read(_CHUNK):
                    writer.write(chunk)
    chmod(target, S_IMODE(status.st_mode))
    utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    os.fstat(descriptor)  # For the usual error if it is closed.
    return readlink(f"/proc/self/fd/{descriptor}")


def same(path: "str | bytes | os.PathLike[str] | int", other: str) -> bool:
    try:
        return os.path.samestat(stat(path), stat(other))
    except OSError:
        return False
