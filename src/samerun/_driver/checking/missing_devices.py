"""Say what a script lacked, when it died asking for a device that is neither present nor emulated."""

import re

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
