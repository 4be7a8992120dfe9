"""Which 16-bit numbers this machine's processor multiplies quickly."""

from functools import cache

import torch
from torch import Tensor

# The processor's flags that give it 16-bit products of its own, on x86 and on Arm.
_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether the processor multiplies numbers of this 16-bit type without widening them."""
    return any(map(torch.cpu.get_capabilities().get, _NATIVE.get(dtype, ())))


def must_widen(tensor: Tensor) -> bool:
    """Whether products of it are many times quicker in float32."""
    return tensor.is_cpu and tensor.dtype in _NATIVE and not is_native(tensor.dtype)
