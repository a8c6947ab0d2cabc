"""Says why a side gave nothing to judge: it crashed, hung, lacked a device, or never trained."""

import contextlib
import re
import signal

from samerun._core.errors import SamerunError
from samerun._driver.checking import shrinking
from samerun._driver.checking.observing import Observed
from samerun._driver.evidence import hooks
from samerun._driver.evidence.endings import first_failure, whereabouts
from samerun._driver.records.stream import Stream

_STACK_LINE = re.compile(r'File "(.+)", line (\d+) in (\S+)')
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|python3\.\d+|samerun[/\\](?!demo))|^<")
_REFUSAL = re.compile(r"Permission denied|Read-only file system|too large for defined data type|readonly database")
_REFUSED_WRITE = (
    "If this works without samerun, it is a write that samerun could not redirect, and refused so as to protect your "
    "files. Let the script write that file in a folder from `tempfile.mkdtemp()`, or leave that step out for the check."
)

STAND_IN_LIMITS = (
    "The stand-in cannot show what only real GPUs do: their kernels' rounding and nondeterminism, "
    "compiled code, NCCL, races between streams, running out of memory, or a tensor left on the wrong device."
)

# An exception's own line, perhaps behind a launcher's label for the rank. Quoted source is indented, and is left out.
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)*[\w.]*(?:Error|Exception): (.*)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

_OTHER_DEVICES = (
    (
        "xla|tpu",
        "an XLA device, and torch_xla is not installed or not imported. Install torch_xla in the version that "
        "matches torch; with PJRT_DEVICE=CPU it needs no TPU",
    ),
    (
        "mps",
        "Apple's MPS device, which samerun does not emulate. Check on a Mac with Apple silicon, "
        "after `pip install torch` there",
    ),
    (
        "xpu",
        "an Intel GPU (XPU), which samerun does not emulate. Check on a machine that has one, "
        "after installing PyTorch's XPU build there",
    ),
    (
        "hpu",
        "an Intel Gaudi device (HPU), which samerun does not emulate. Check on a machine that has one, "
        "after installing habana-torch-plugin there",
    ),
    (
        "npu",
        "an Ascend device (NPU), which samerun does not emulate. Check on a machine that has one, "
        "after installing torch_npu there",
    ),
)
_ABSENT = (
    r"not linked with support for (?:{0}) devices",
    r"not compiled with (?:{0}) enabled",
    r"without (?:{0}) backend",
    r"without ATen_(?:{0}) library",
    r"on a (?:{0}) device but",
    r"at start of device string: (?:{0})\b",
    r"No module named 'torch[._](?:{0})'",
    r"module 'torch' has no attribute '(?:{0})'",
    r"`(?:{0})Accelerator` can not run",
    r"Module not found: 'torch_(?:{0})'",
    r"'aten::empty[\w.]*' with arguments from the '(?:{0})' backend",
)
_CUDA_ABSENT = re.compile(
    "not compiled with CUDA enabled|Found no NVIDIA driver|No CUDA GPUs are available|without ATen_cuda library|"
    "not linked with support for cuda|Cannot access accelerator device|doesn't have NCCL built in"
)
_CUDA_PACKAGE = re.compile(r"No module named '(apex|bitsandbytes|cupy|flash_attn|transformer_engine|triton)['.]")


def failure(observed: Observed) -> SamerunError:
    side = f"The {observed.setup.name} ({observed.setup.command})"
    if observed.setup.command.ranks:
        side += ", run as a few ranks in a simulated group (see --max-processes),"
    if faults := observed.run.notes("fault"):
        return SamerunError(f"{side} could not be observed: {faults[0]}.\n\n{_output(observed, 0)}")
    if observed.watch.hung:
        return SamerunError(_hang(side, observed))
    if observed.failed:
        return SamerunError(_crash(side, observed))
    if reason := hooks.gaps([observed.run]).get("step"):
        return SamerunError(f"{side} could not be observed: {reason}.")
    passes = max((stream.status.backwards for stream in observed.run.all_streams), default=0)
    seen = f"it made {passes:,} backward passes, but" if passes else "it"
    hint = (
        "samerun does not follow weights that are updated by hand: put the update into an optimizer."
        if passes
        else "Check that these arguments make it train, and that it does not resume from a finished run."
    )
    return SamerunError(
        f"{side} saw no training: {seen} ended without a step of a torch.optim optimizer. {hint}\n\n"
        f"{_output(observed, 0)}".rstrip()
    )


def _output(observed: Observed, index: int) -> str:
    return observed.watch.running.output(index, 30).strip("\n")


def _hang(side: str, observed: Observed) -> str:
    lines = [f"{side} made no progress for {observed.watch.waited:.0f} s, and was stopped."]
    known = {stream.process.pid: stream for stream in observed.run.streams}
    for pid, stream in known.items():
        lines.append(f"  rank {stream.rank} {whereabouts(stream)}{_line(observed, pid) * (not stream.status.inside)}")
    for pid in observed.watch.stacks.keys() - known.keys() if not known else ():
        lines.append(f"  process {pid} had not begun to train{_line(observed, pid)}")
    return "\n".join([*lines, "If it was only slow, raise --timeout."])


def _line(observed: Observed, pid: int) -> str:
    frames = _STACK_LINE.findall(observed.watch.stacks.get(pid, ""))
    return next((f", at {file}:{line} in {name}" for file, line, name in frames if not _LIBRARY.search(file)), "")


def _crash(side: str, observed: Observed) -> str:
    codes = observed.watch.exit_codes
    stream = first_failure(observed.run)
    by_rank = observed.setup.command.processes is not None and not observed.setup.command.ranks
    index = stream.rank if stream and by_rank and stream.rank < len(codes) else None
    # A rank that died before it had a record explains its peers' broken connections.
    recorded = {other.rank for other in observed.run.all_streams}
    silent = [rank for rank, code in enumerate(codes) if code and rank not in recorded]
    if stream is None or (by_rank and silent and (stream.end is None or stream.end.communicating)):
        stream, index = None, next(iter(silent or [rank for rank, code in enumerate(codes) if code]), 0)
    detail = _traceback(observed, stream) or _output(observed, index or 0)
    rank = stream.rank if stream else index
    who = f"rank {rank}" if len(codes) > 1 or observed.run.world > 1 else "it"
    what = f"{who} {_cause(stream, codes[index or 0] if by_rank or stream is None else None)}"
    hints = [explain_missing_device(detail), _REFUSED_WRITE if _REFUSAL.search(detail) else None]
    hints.append(shrinking.hint(observed.folder))
    return "\n\n".join(filter(None, [f"{side} failed: {what}.", detail.rstrip(), *hints]))


def _traceback(observed: Observed, stream: Stream | None) -> str:
    if stream is None or stream.end is None or stream.end.error == "SystemExit":
        return ""
    with contextlib.suppress(OSError):
        return (observed.watch.diagnostics / f"{stream.process.pid}.traceback").read_text(errors="replace")
    return ""


def _cause(stream: Stream | None, code: int | None) -> str:
    where = f"; it {whereabouts(stream)}" if stream else ""
    if code is not None and code < 0:
        hint = " (as the system does when memory runs out)" if -code == signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-code).name}{hint}{where}"
    if stream is not None:
        return whereabouts(stream)
    return f"exited with status {code}"


def explain_missing_device(traceback_text: str) -> str | None:
    """What is missing and what to install, or None if the failure has another cause."""
    for message in reversed(_EXCEPTION.findall(_COLOUR.sub("", traceback_text))):
        for names, advice in _OTHER_DEVICES:
            if any(re.search(pattern.format(names), message, re.IGNORECASE) for pattern in _ABSENT):
                return f"The script asks for {advice}."
        if package := _CUDA_PACKAGE.search(message):
            return (
                f"The script needs {package[1]}, which is not installed, and whose GPU kernels samerun does not "
                "emulate. Turn off the option that uses it, or install it and check on a machine with a GPU."
            )
        if _CUDA_ABSENT.search(message):
            return (
                "The script uses CUDA in a way that the GPU stand-in does not cover. "
                "Check on a machine with a GPU, after installing PyTorch's CUDA build there."
            )
    return None
