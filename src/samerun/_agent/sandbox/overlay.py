"""The changes that a script can make to its view. None of them touches a protected file."""

import contextlib
import errno
import os
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG

from samerun._agent.sandbox import real
from samerun._agent.sandbox.view import Place, View
from samerun._agent.sandbox.zones import Zone
from samerun._core.overlay import STAGED

# The kernel's answers for the root of an overlay or of a folder that is written directly, and for a socket in one.
_HELD = (errno.EBUSY, errno.EROFS, errno.EACCES, errno.EPERM)


class Overlay(View):
    def substitute(self, path: str, copy: str) -> None:
        """Show `copy` at `path`, unless another process of the run has done so, or has since changed the file."""
        place = self.locate(Path(path).resolve())
        self._watch_library(place.path)
        # In a kernel's overlay, the copy has been in place from the start.
        if place.lower_mode and not place.upper_mode and place.zone is not Zone.MOUNTED:
            self._publish(str(Path(copy).resolve()), place)

    def to_create(self, place: Place) -> str:
        """The real path at which to make something new."""
        if place.mode:
            raise real.error(errno.EEXIST, place.path)
        return self._entry(place)

    def to_change(self, place: Place, keep_contents: bool = True) -> str:
        """The real path to write, or to create if there is nothing yet."""
        if not place.mode:
            return self._entry(place)
        if place.unprotected:
            return place.path
        if not place.upper_mode:
            if place.is_folder:
                self._make_twin(place.path)
            elif S_ISREG(place.mode) or S_ISLNK(place.mode):
                self._publish(place.path, place, keep_contents)
            else:
                return place.path  # A pipe or a device stores nothing.
        return self.upper + place.path

    def to_write(self, place: Place, keep_contents: bool) -> str:
        if place.is_folder:
            raise real.error(errno.EISDIR, place.path)
        if place.lower_mode and not place.upper_mode and not real.may_write(place.path):
            raise real.error(errno.EACCES, place.path)
        return self.to_change(place, keep_contents)

    def remove(self, place: Place) -> None:
        """Remove a file or an empty folder."""
        if not place.mode:
            raise real.error(errno.ENOENT, place.path)
        if place.is_folder and self.names(place):
            raise real.error(errno.ENOTEMPTY, place.path)
        remove = real.rmdir if place.is_folder else real.unlink
        if place.unprotected and not place.upper_mode:
            try:
                return remove(place.path)
            except OSError as error:
                if error.errno not in _HELD or not real.may_write(_folder_of(place.path)):
                    raise
        self.hide(place)
        if place.upper_mode:
            remove(self.upper + place.path)

    def rename(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise real.error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.path.startswith(f"{source.path}/"):
            raise real.error(errno.EINVAL, source.path)
        if target.mode and target.is_folder != source.is_folder:
            raise real.error(errno.EISDIR if target.is_folder else errno.ENOTDIR, source.path)
        if target.is_folder and self.names(target):
            raise real.error(errno.ENOTEMPTY, source.path)
        if target.is_folder:
            # It may only look empty, or be a mount point.
            self.remove(target)
            target = self.locate(target.path, follow=False)
        destination = self._entry(target)
        if not self._move(source, destination):
            staged = _name_beside(destination)
            self._copy_tree(source, staged)
            real.rename(staged, destination)
            self._remove_tree(source)

    def hide(self, place: Place) -> None:
        if place.lower_mode:
            folder, _, name = place.path.rpartition("/")
            self._make_twin(folder)
            self._watch_library(place.path)
            real.make_folders(self.whiteouts(folder))
            real.create(f"{self.whiteouts(folder)}/{name}")

    def _entry(self, place: Place) -> str:
        if place.unprotected:
            return place.path
        folder = _folder_of(place.path)
        # Libraries choose where to write by trying.
        if not real.may_write(folder) and self.locate(folder).lower_mode:
            raise real.error(errno.EACCES, place.path)
        self._make_twin(folder)
        self._watch_library(place.path)
        return self.upper + place.path

    def _make_twin(self, folder: str) -> None:
        if not self._known_in_use:
            real.create(self._in_use)
            self._known_in_use = True
        real.make_folders(self.upper + folder)

    def _watch_library(self, changed: str) -> None:
        if "/__pycache__" not in changed:
            self.libraries = tuple(folder for folder in self.libraries if not changed.startswith(folder))

    def _publish(self, source: str, place: Place, contents: bool = True) -> None:
        """Ranks race to copy one file. The first whole copy wins, so that they all write to the same one."""
        staged = _name_beside(self.upper + place.path)
        self._make_twin(_folder_of(place.path))
        self._watch_library(place.path)
        real.copy_file(source, staged, contents)
        with contextlib.suppress(FileExistsError):
            real.link(staged, self.upper + place.path, follow_symlinks=False)
        real.unlink(staged)

    def _move(self, source: Place, destination: str) -> bool:
        """False if it takes a copy."""
        if (not source.unprotected and not source.upper_mode) or (source.upper_mode and S_ISDIR(source.lower_mode)):
            return False
        try:
            real.rename(self.source(source), destination)
        except OSError as error:
            if error.errno != errno.EXDEV and (error.errno not in _HELD or source.path not in self._zones):
                raise
            return False
        if not source.unprotected:
            self.hide(source)
        return True

    def _copy_tree(self, place: Place, target: str) -> None:
        if not place.is_folder:
            real.copy_file(self.source(place), target)
            return
        real.mkdir(target)
        for name in self.names(place):
            self._copy_tree(self.child(place, name), f"{target}/{name}")

    def _remove_tree(self, place: Place) -> None:
        if not place.unprotected:
            self.hide(place)
            place = place._replace(lower_mode=0, zone=Zone.REDIRECTED)
        if place.is_folder:
            for name in self.names(place):
                self._remove_tree(self.child(place, name))
        if (place := self.locate(place.path, follow=False)).mode:
            self.remove(place)


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def _name_beside(path: str) -> str:
    """In the same folder, since a file cannot always be moved to another: across mounts, or under Landlock."""
    return f"{_folder_of(path)}/{STAGED}{os.urandom(8).hex()}"
