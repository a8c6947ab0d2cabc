"""What samerun asks of a parent process, and how it travels."""

import contextlib
import json
import os
import socket
import tempfile
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    log: str
    # "module" or "module:name", to import before forking. With none, the command is executed afresh.
    preload: list[str]


def send(requests: socket.socket, request: Request) -> socket.socket:
    """Returns the channel to the new process's keeper. Does not wait for the parent, which may be importing."""
    ours, theirs = socket.socketpair()
    # A file with no name: it holds the environment's secrets, and may not fit a socket's buffer.
    with theirs, tempfile.TemporaryFile() as body:
        body.write(json.dumps(asdict(request)).encode())
        body.seek(0)
        # If the parent has died, the channel shows it by closing.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(requests, [b"r"], [body.fileno(), theirs.fileno()])
    return ours


def receive(requests: socket.socket) -> tuple[Request, int] | None:
    """The next request and its channel, or None when no more will come."""
    message, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
    if not message:
        return None
    with os.fdopen(descriptors[0], "rb") as body:
        return Request(**json.load(body)), descriptors[1]
