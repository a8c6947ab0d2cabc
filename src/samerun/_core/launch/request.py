"""What samerun asks of a parent process, how that travels, and which variables decide what an import does."""

import contextlib
import json
import os
import socket
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

# The socket at which a Python that the command starts may ask for a warm fork; and the process that has had its answer.
ADOPTER = "SAMERUN_ADOPTER"
STARTED_COLD = "SAMERUN_STARTED_COLD"
# The names of the variables that a warm parent's imports have set, which that Python inherits.
SET_BY_IMPORTS = "SAMERUN_SET_BY_IMPORTS"
# One message carries 253.
MOST_DESCRIPTORS = 200

# The interpreter, the loader and native libraries read these where Python cannot see it. The last few are read in
# Python, and are listed so that a run which sets them gets a parent of its own instead of a cold start.
_PREFIXES = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LC_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "VECLIB_", "DNNL_", "ONEDNN_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_", "NCCL_", "HIP_", "HSA_", "ROCR_", "PJRT_", "XLA_", "TPU_"),
    *("TORCHDYNAMO_", "TORCHINDUCTOR_", "HF_", "TRANSFORMERS_", "XDG_"),
)
_NAMES = frozenset({"HOME", "LANG", "PATH", "TMPDIR", "TZ"})
# torchrun sets it.
_READ_BY_A_GROUP = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

# No preloaded library keeps these from the time of its import.
DIFFER_BY_RUN = frozenset({"MASTER_PORT", "SAMERUN_JOB", "TORCHELASTIC_RUN_ID", ADOPTER, STARTED_COLD})


@dataclass(frozen=True)
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    # None for a process that another has started, which gets that one's `descriptors` under these numbers instead.
    log: str | None
    # "module" or "module:name", to import before forking. With none, the command is executed afresh.
    preload: list[str]
    descriptors: list[int] = field(default_factory=list)
    # The variables that the sandbox or an import has set, as they were before. None where there was none.
    earlier: dict[str, str | None] = field(default_factory=dict)

    @property
    def env_at_import(self) -> dict[str, str]:
        return {name: value for name, value in {**self.env, **self.earlier}.items() if value is not None}


class Peer(NamedTuple):
    pid: int
    user: int
    group: int


def peer_of(connection: socket.socket) -> Peer:
    return Peer(*struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def send(requests: socket.socket, request: Request, descriptors: Sequence[int] = ()) -> socket.socket:
    """Returns the channel to the new process's supervisor. Does not wait for the parent, which may be importing."""
    ours, theirs = socket.socketpair()
    # A file with no name: it holds the environment's secrets, and may not fit a socket's buffer.
    with theirs, tempfile.TemporaryFile() as body:
        body.write(json.dumps(asdict(request)).encode())
        body.seek(0)
        # If the parent has died, the channel shows it by closing.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(requests, [b"r"], [body.fileno(), theirs.fileno(), *descriptors])
    return ours


def receive(requests: socket.socket) -> tuple[Request, int, list[int]] | None:
    """The next request, its channel and its descriptors, or None when no more will come."""
    message, descriptors, _, _ = socket.recv_fds(requests, 1, 2 + MOST_DESCRIPTORS)
    if not message:
        return None
    with os.fdopen(descriptors[0], "rb") as body:
        return Request(**json.load(body)), descriptors[1], descriptors[2:]


def matters_at_import(name: str) -> bool:
    return name in _NAMES or (name.startswith(_PREFIXES) and name != _READ_BY_A_GROUP)
