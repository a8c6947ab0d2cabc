"""What a run's overlay folder holds, and the plan that all its processes follow."""

import enum
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

# Begins the name of a file that is not yet whole.
STAGED = ".samerun-staged-"


class Level(str, enum.Enum):
    """What stands behind the Python overlay."""

    NAMESPACE = "namespace"
    LANDLOCK = "landlock"
    MACOS = "macos"
    PYTHON = "python"


class Plan(NamedTuple):
    """The run's first process makes it. All paths are real ones."""

    level: Level
    # Folders that are written directly. The project and what was in /dev/shm are not, even inside these.
    direct: list[str]
    project: str
    in_memory: list[str]
    # Folders that the kernel has laid an overlay over.
    mounted: list[str]
    # They send to the run's own folder what native tools could not write in their usual places.
    variables: dict[str, str]
    users_temporary: str | None
    # Folders can arrive writable during the run, and no Landlock guards them.
    has_open_automounts: bool = False

    @property
    def is_enforced(self) -> bool:
        """Only an overlay can protect a project inside a folder that is written directly."""
        project = Path(self.project)
        exposed, covered = (any(map(project.is_relative_to, folders)) for folders in (self.direct, self.mounted))
        return self.level is not Level.PYTHON and (covered or not exposed) and not self.has_open_automounts


class Layout:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        # What the Python overlay took, each file at its absolute path. Once the run has ended, all that it wrote.
        self.files = self.folder / "files"
        self.deleted = self.folder / "deleted"
        # There from the Python overlay's first change on.
        self.in_use = self.folder / "in-use"
        self.temporary = self.folder / "tmp"
        # A link to it, for the paths of sockets.
        self.short_link = Path(f"/tmp/samerun-{hashlib.blake2s(os.fsencode(self.folder), digest_size=6).hexdigest()}")
        # TMPDIR for programs that could not write in the user's. Sockets go there, so its name is short.
        self.for_programs = self.temporary / "t"
        self.downloads = self.folder / "downloads"
        self.gates = self.folder / "gates"
        self.plan = self.folder / "plan.json"
        self.mounts = self.folder / "mounts"
        self.mounted_files = self.mounts / "files"
        self.mount_work = self.mounts / "work"
        # There only for the processes in the run's namespace.
        self.inside = self.mounts / "namespace/inside"

    def holds(self, path: Path) -> bool:
        """False if a link that the script made on the way to `path` leads elsewhere, perhaps to the user's files."""
        return path.is_relative_to(self.folder) and os.path.realpath(path.parent) == str(path.parent)

    def read_plan(self) -> Plan | None:
        try:
            plan = Plan(*json.loads(self.plan.read_text()))
        except FileNotFoundError:
            return None
        return plan._replace(level=Level(plan.level))

    def write_plan(self, plan: Plan) -> None:
        draft = self.plan.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(plan))
        draft.replace(self.plan)


def stamp_of(status: os.stat_result) -> str:
    """It shows that the script has since saved something else there."""
    return f"{status.st_size} bytes at {status.st_mtime_ns}"
