"""The file system as the script sees it: the user's files, with a run's changes laid over them.

A changed or new file lives at its own absolute path under `upper`. A whiteout hides one of the user's paths and all
below it, and is never removed, since whatever is in `upper` comes first. All state is on disk, so that the processes
of a run share it.
"""

import errno
import functools
import hashlib
import os
from collections.abc import Mapping
from stat import S_IFDIR, S_ISDIR, S_ISLNK
from typing import Any, NamedTuple

from samerun._agent.sandbox import real
from samerun._agent.sandbox.zones import Zone, is_foreign, library_folders
from samerun._core.overlay import STAGED, Layout

_MOST_LINKS = 40
# Links in these are not paths: /dev/stdout leads to /proc/self/fd/1, and that to "pipe:[7]".
_KERNEL = ("/dev", "/proc", "/sys")


class Place(NamedTuple):
    """Where a path leads. The modes are 0 for a layer that shows nothing there."""

    path: str
    upper_mode: int
    lower_mode: int
    zone: Zone

    @property
    def mode(self) -> int:
        return self.upper_mode or self.lower_mode

    @property
    def is_folder(self) -> bool:
        return S_ISDIR(self.mode)

    @property
    def unprotected(self) -> bool:
        """Python leaves it to the kernel."""
        return self.zone is not Zone.REDIRECTED and (not self.upper_mode or S_ISDIR(self.lower_mode))


_ROOT = Place("", S_IFDIR, S_IFDIR, Zone.REDIRECTED)


class View:
    def __init__(self, layout: Layout, zones: Mapping[str, Zone]) -> None:
        self.upper = str(layout.files)
        self.layout = layout
        self._zones = zones
        self._whiteouts = str(layout.deleted)
        self._in_use, self._known_in_use = str(layout.in_use), False
        self.libraries = tuple(f"{library}/" for library in library_folders())
        real.make_folders(self.upper)

    def is_unchanged(self, path: object) -> bool:
        """Whether a read can skip the walk: it comes from an import, or the run has had nothing redirected so far."""
        if type(path) is str and path.startswith(self.libraries) and "/../" not in path:
            return True
        self._known_in_use = self._known_in_use or real.access(self._in_use, os.F_OK)
        return not self._known_in_use

    def as_seen(self, path: str) -> str:
        return (path[len(self.upper) :] or "/") if f"{path}/".startswith(f"{self.upper}/") else path

    def locate(self, given: Any, dir_fd: int | None = None, follow: bool = True) -> Place:
        """Resolve a path as the kernel would. Only its last part may be missing."""
        path = os.fsdecode(given)
        if not path:
            raise real.error(errno.ENOENT, given)
        if not path.startswith("/"):
            path = f"{self.as_seen(real.getcwd() if dir_fd is None else real.path_of(dir_fd))}/{path}"
        must_be_folder = path.endswith("/")
        remaining = _parts(self.as_seen(path))
        trail, links = [_ROOT], 0
        while remaining:
            name, parent = remaining.pop(), trail[-1]
            if not parent.is_folder:
                raise real.error(errno.ENOTDIR if parent.mode else errno.ENOENT, given)
            if name == "..":
                del trail[max(1, len(trail) - 1) :]
            elif parent.path in _KERNEL and f"{parent.path}/{name}" != "/dev/shm":
                path = "/".join([parent.path, name, *reversed(remaining)])
                return Place(path, 0, real.mode_of(path), Zone.DIRECT)
            elif name != ".":
                place = self.child(parent, name)
                if S_ISLNK(place.mode) and (follow or remaining or must_be_folder):
                    if (links := links + 1) > _MOST_LINKS:
                        raise real.error(errno.ELOOP, given)
                    target = self.as_seen(real.readlink(self.source(place)))
                    remaining += _parts(target)
                    if target.startswith("/"):
                        del trail[1:]
                else:
                    trail.append(place)
        if must_be_folder and trail[-1].mode and not trail[-1].is_folder:
            raise real.error(errno.ENOTDIR, given)
        return trail[-1]

    def child(self, parent: Place, name: str) -> Place:
        path = f"{parent.path}/{name}"
        # A folder with no twin in `upper` has had no change anywhere below it.
        upper = real.mode_of(self.upper + path) if parent.upper_mode else 0
        if not parent.lower_mode:
            return Place(path, upper, 0, Zone.REDIRECTED)
        lower, zone = real.status_of(path), self._zones.get(path, parent.zone)
        if lower and parent.upper_mode and self._is_hidden(parent.path, name):
            return Place(path, upper, 0, Zone.REDIRECTED)
        if lower and zone is Zone.MOUNTED and is_foreign(lower):
            zone = Zone.REDIRECTED
        return Place(path, upper, lower.st_mode if lower else 0, zone)

    def source(self, place: Place) -> str:
        """The real path to read. For something missing, one where nothing is."""
        if S_ISDIR(place.lower_mode) or (not place.upper_mode and (place.lower_mode or place.unprotected)):
            return place.path or "/"
        return self.upper + place.path

    def names(self, place: Place) -> list[str]:
        """The user's entries first and in their own order, since a script may depend on it."""
        return [name for name in self._names(place) if not name.startswith(STAGED)]

    def _names(self, place: Place) -> list[str]:
        if not (place.is_folder and place.upper_mode and place.lower_mode):
            return real.listdir(self.source(place))
        whiteouts = self.whiteouts(place.path)
        hidden = set(real.listdir(whiteouts)) if real.mode_of(whiteouts) else set()
        kept = [name for name in real.listdir(place.path or "/") if name not in hidden]
        return list(dict.fromkeys([*kept, *real.listdir(self.upper + place.path)]))

    def whiteouts(self, folder: str) -> str:
        return f"{self._whiteouts}/{_digest(folder)}"

    def _is_hidden(self, folder: str, name: str) -> bool:
        return real.access(f"{self.whiteouts(folder)}/{name}", os.F_OK)


@functools.lru_cache(maxsize=1024)
def _digest(folder: str) -> str:
    return hashlib.blake2s(os.fsencode(folder), digest_size=16).hexdigest()


def _parts(path: str) -> list[str]:
    """Last first."""
    return [part for part in reversed(path.split("/")) if part]
