"""What a stacked step may do with a tensor, by the name of the PyTorch function.

A function that is listed nowhere here runs client by client, which is slow but gives each its own result.
"""

from functools import cache
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BATCHED = _names(
    """
    add sub rsub mul div true_divide truediv rtruediv rdiv floordiv mod remainder neg negative pow rpow radd rmul
    iadd isub imul itruediv abs sign square sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan tanh erf
    floor ceil round clamp clamp_min clamp_max clip minimum maximum lerp addcmul nan_to_num where masked_fill
    eq ne lt le gt ge and or xor invert rand ror iand ior logical_and logical_or logical_not isfinite isnan isinf
    sum mean var std var_mean norm linalg_norm linalg_vector_norm max min amax amin argmax argmin any all
    logsumexp logaddexp cumsum sort argsort topk
    matmul rmatmul mm bmm mv dot outer einsum addmm baddbmm linear conv1d conv2d conv3d embedding
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose t permute movedim expand expand_as
    broadcast_to broadcast_tensors repeat contiguous clone detach chunk split unbind narrow select cat concat stack
    flip roll pad diagonal tril triu getitem setitem gather index_select index_add copy fill zero one_hot
    to type_as float double half bfloat16 long int bool zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_tensor tensor as_tensor
    relu relu6 leaky_relu elu selu gelu silu mish softplus hardtanh hardswish sigmoid log_sigmoid softmax log_softmax
    dropout normalize cosine_similarity layer_norm batch_norm group_norm rms_norm
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    scaled_dot_product_attention multi_head_attention_forward
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits
    """
)
"""Under ``vmap`` these give each client its own value and gradient, or raise. An in-place form has the same name."""

ATTENDING = _names("scaled_dot_product_attention multi_head_attention_forward")
"""Under ``vmap`` no tensor seems to need a gradient, so their fused kernels would keep too little for one."""

DESCRIBING = _names(
    """
    shape size dim ndim ndimension numel nelement len dtype device layout is_cuda is_cpu is_sparse is_nested is_meta
    is_quantized is_floating_point is_complex element_size hash
    """
)
"""These read nothing that differs between clients."""

DRAWS = _names("rand randn randint randperm")
"""Random tensors that depend on no other, so that they can be drawn before a pass."""

VIEWS = _names("T mT")

BEYOND_VALUES = _names(
    """
    data grad grad_fn is_leaf retain_grad retains_grad requires_grad register_hook register_post_accumulate_grad_hook
    backward numpy array dlpack data_ptr storage untyped_storage storage_offset stride is_contiguous deepcopy reduce_ex
    set resize resize_as record_stream repr format
    """
)
"""These reach a tensor's memory or its place in the graph, and a client's row of a stack has neither to itself."""

ASSIGNING = _names("iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor ilshift irshift setitem")
"""Operators that write into their first operand. Functions that do so end with an underscore."""

RESHAPING = _names("squeeze unsqueeze transpose t detach as_strided swapaxes swapdims")
"""In place, these change a tensor without changing its values."""


@cache
def describe(func: Any) -> tuple[str, bool]:
    """A function's name without underscores, and whether it writes into its first argument."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        owner = func.__self__
        return getattr(owner, "fget", owner).__name__, name != "__get__"
    if name in ("__bool__", "__float__", "__int__", "__index__"):
        return "item", False
    return name.strip("_"), name.strip("_") in ASSIGNING or (name.endswith("_") and not name.endswith("__"))


def is_pytorchs(func: Any) -> bool:
    """Whether its name says what it is, which that of another library's operator need not."""
    return not isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OperatorBase)
