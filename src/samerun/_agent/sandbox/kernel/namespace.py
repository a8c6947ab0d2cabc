"""One mount namespace for all processes of a run, inside a user namespace for a user who is not root.

Only its processes hold it. One that comes when all earlier ones have ended makes a new one, over the same files.
"""

import contextlib
import errno
import json
import os
import socket
import stat
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from samerun._agent.sandbox.kernel import libc
from samerun._core.overlay import Layout

_NEW_MOUNTS, _NEW_USERS = 0x00020000, 0x10000000
_CAPABILITIES_VERSION = 0x20080522


def join(layout: Layout) -> bool:
    """Enter the namespace of any other process of the run. False if there is none."""
    pids = sorted((int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()), reverse=True)
    return any(os.access(f"/proc/{pid}/root{layout.inside}", os.F_OK) and _enter(pid) for pid in pids)


def create(layout: Layout, arrange: Callable[[], list[Path]]) -> list[str]:
    """Make one and enter it. A child makes it, since a process cannot leave a namespace that turned out useless."""
    layout.mounts.mkdir(exist_ok=True)
    # Inside, the group of a shared project folder would have no number.
    os.chown(layout.mounts, -1, os.getegid())
    layout.mounts.chmod(stat.S_IRWXU)
    layout.mount_work.mkdir(exist_ok=True)
    ours, theirs = socket.socketpair()
    if not (maker := os.fork()):
        ours.close()
        _make(theirs, arrange)
    theirs.close()
    try:
        with ours, ours.makefile("rb") as answers:
            answer: list[str] | str = json.loads(answers.readline() or '"its maker ended"')
            if isinstance(answer, str) or not _enter(maker):
                raise OSError(errno.EPERM, f"no mount namespace: {answer}")
            return answer
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(maker, 0)


def _make(channel: socket.socket, arrange: Callable[[], list[Path]]) -> NoReturn:
    try:
        answer: list[str] | str
        try:
            _unshare()
            answer = list(map(str, arrange()))
        except Exception as error:
            answer = str(error)
        channel.sendall(f"{json.dumps(answer)}\n".encode())
        channel.recv(1)
    finally:
        os._exit(0)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        # In a user namespace, root could no longer read the files of others.
        libc.call("unshare", _NEW_MOUNTS)
        return
    libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)


def _enter(pid: int) -> bool:
    """False if that process has ended meanwhile."""
    folder, is_root = Path.cwd(), os.geteuid() == 0
    with contextlib.ExitStack() as stack:
        opened = {}
        for name in ("ns/user", "ns/mnt", "root"):
            try:
                opened[name] = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
            except OSError:
                return False
            stack.callback(os.close, opened[name])
        if not is_root:
            libc.call("setns", opened["ns/user"], _NEW_USERS)
        libc.call("setns", opened["ns/mnt"], _NEW_MOUNTS)
        # That has reset both the root, which a container may have moved, and the working folder.
        os.fchdir(opened["root"])
    os.chroot(".")
    if not is_root:
        # Entering gave this process root's powers over the user's files.
        libc.call("capset", struct.pack("=Ii", _CAPABILITIES_VERSION, 0), bytes(24))
    os.chdir(folder)
    return True
