"""Which environment variables decide what importing a library does."""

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


def matters_at_import(name: str) -> bool:
    return name in _NAMES or name.startswith(_PREFIXES)
