"""Landlock, in Linux from 5.13 on, refuses writes outside some folders. It needs no privilege."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable

from samerun._agent.sandbox.kernel import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

_WRITE_FILE, _MAKE_SOCKET, _MOVE, _TRUNCATE = 1 << 1, 1 << 9, 1 << 13, 1 << 14
# Bits 4 to 12 remove or make an entry. A socket stores nothing, and libraries bind theirs wherever they like.
_CHANGE_FOLDER = (1 << 13) - (1 << 4) - _MAKE_SOCKET


def restrict(writable: Iterable[str]) -> None:
    # In version 1, no file can be moved or linked to another folder at all.
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = _WRITE_FILE | _CHANGE_FOLDER | _MOVE * (version >= 2) | _TRUNCATE * (version >= 3)
    rules = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        # A script may open its own output again, as /dev/stdout.
        for path in (*writable, "/proc/self/fd/1", "/proc/self/fd/2"):
            with contextlib.suppress(OSError):
                _allow(rules, path, rights)
        libc.call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        libc.call("syscall", _RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _WRITE_FILE | _TRUNCATE
        libc.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
