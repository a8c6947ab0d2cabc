"""What samerun asks of a parent process, how that travels, and which variables decide what an import does."""

import contextlib
import json
import os
import socket
import tempfile
from dataclasses import asdict, dataclass

# The interpreter, the loader and native libraries read these where Python cannot see it. The last few are read in
# Python, and are listed so that a run which sets them gets a parent of its own instead of a cold start.
_PREFIXES = (
    *("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LC_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "VECLIB_", "DNNL_", "ONEDNN_", "NPY_", "NUMPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "NVIDIA_", "NCCL_", "HIP_", "HSA_", "ROCR_", "PJRT_", "XLA_", "TPU_"),
    *("TORCHDYNAMO_", "TORCHINDUCTOR_", "HF_", "TRANSFORMERS_", "XDG_"),
)
_NAMES = frozenset({"HOME", "LANG", "LOCAL_RANK", "PATH", "RANK", "TMPDIR", "TZ"})

# No preloaded library keeps these from the time of its import.
DIFFER_BY_RUN = frozenset({"MASTER_PORT", "SAMERUN_JOB", "TORCHELASTIC_RUN_ID"})


@dataclass(frozen=True)
class Request:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    log: str
    # "module" or "module:name", to import before forking. With none, the command is executed afresh.
    preload: list[str]


def send(requests: socket.socket, request: Request) -> socket.socket:
    """Returns the channel to the new process's supervisor. Does not wait for the parent, which may be importing."""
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


def matters_at_import(name: str) -> bool:
    return name in _NAMES or name.startswith(_PREFIXES)
