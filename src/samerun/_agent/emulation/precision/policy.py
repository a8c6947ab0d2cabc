"""Make the CPU's autocast choose types as CUDA's does.

The CPU's own lists leave normalisations, softmax, sums and powers in 16 bits, and so overstate the error.
"""

import functools
from typing import Any

import torch

from samerun._agent.emulation.precision import products

_LOWERED = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru gru_cell linalg_multi_dot linalg_vecdot linear lstm lstm_cell matmul mm mv
    prelu rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention
""".split()  # noqa: SIM905
_RAISED = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss
    kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm
    nuclear_norm pdist poisson_nll_loss pow prod reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss
    softmax softplus sum tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""".split()  # noqa: SIM905
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905

_ELIGIBLE = (torch.float32, *products.HALVES)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@functools.cache
def install() -> None:
    products.install()
    for names, kernel in ((_LOWERED, _lower), (_RAISED, _raise), (_WIDEST, _widen)):
        for name in names:
            for operator in products.overloads(name):
                if not operator._schema.is_mutable:
                    products.register(operator, "AutocastCPU", kernel)


def _lower(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return _run_as(torch.get_autocast_dtype("cpu"), operator, args, kwargs)


def _raise(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return _run_as(torch.float32, operator, args, kwargs)


def _widen(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    wide = any(isinstance(arg, torch.Tensor) and arg.dtype == torch.float32 for arg in args)
    return _run_as(torch.float32 if wide else torch.get_autocast_dtype("cpu"), operator, args, kwargs)


def _run_as(dtype: torch.dtype, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*products.cast(args, _ELIGIBLE, dtype), **kwargs)
