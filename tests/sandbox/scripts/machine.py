"""machine.py TRAITS COMMAND...: run the command as on another Linux machine. TRAITS is a JSON object:

without: system calls that the kernel refuses, as a container's or an old one does.
old_landlock: no file can be moved to another folder, as under Landlock's first version.
binds: [source, target] pairs to mount. user: the ids [user, group, further group] to run as. These two need root.
"""

import ctypes
import errno
import json
import os
import platform
import stat
import struct
import sys
from pathlib import Path

NUMBERS = {"unshare": {"x86_64": 272, "aarch64": 97}[platform.machine()], "landlock": 444}
BIND, PRIVATE, RECURSIVE = 4096, 1 << 18, 16384
libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    result = getattr(libc, name)(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments))
    assert result != -1, (name, os.strerror(ctypes.get_errno()))
    return result


def bind(source, target):
    call("mount", os.fsencode(source), os.fsencode(target), None, BIND | RECURSIVE, None)


def show_to_all(folder):
    """Python may be installed in root's home folder. Only this process and its children see the change."""
    for closed in reversed(folder.parents):
        if not closed.stat().st_mode & stat.S_IXOTH:
            below = closed / folder.relative_to(closed).parts[0]
            held = os.open(below, os.O_PATH)
            call("mount", b"none", os.fsencode(closed), b"tmpfs", 0, b"mode=755")
            below.mkdir()
            bind(f"/proc/self/fd/{held}", below)


def refuse(names):
    program = [(0x20, 0, 0, 0)]  # Load the call's number.
    for name in names:
        program += [(0x15, 0, 1, NUMBERS[name]), (0x06, 0, 0, 0x50000 | errno.ENOSYS)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


traits = json.loads(sys.argv[1])
if traits.get("user") or traits.get("binds"):
    call("unshare", 0x20000)
    call("mount", None, b"/", None, PRIVATE | RECURSIVE, None)
for source, target in traits.get("binds", ()):
    bind(source, target)
if traits.get("user"):
    for folder in (sys.base_prefix, sys.prefix, Path(__file__).parents[3]):
        show_to_all(Path(folder).resolve())
    user, group, *others = traits["user"]
    os.setgroups(others)
    os.setgid(group)
    os.setuid(user)
call("prctl", 38, 1, 0, 0, 0)  # No new privileges, which both of the following need.
if traits.get("old_landlock"):
    make_block_device = 1 << 11
    call("syscall", 446, call("syscall", 444, struct.pack("Q", make_block_device), 8, 0), 0)
refuse(traits.get("without", ()))
os.execve(sys.argv[2], sys.argv[2:], json.loads(os.environ["ENVIRONMENT"]))
