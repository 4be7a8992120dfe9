"""A quicker form of the activation in SigLIP's vision towers."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from medvcd_sdk.engine.swaps import holding


def gelu_by_sigmoid(x: Tensor) -> Tensor:
    """The tanh form of GELU, by 1 + tanh(u) = 2·sigmoid(2u). On a CPU, tanh takes twice as long."""
    scale = math.sqrt(8 / math.pi)
    twice_u = torch.addcmul(x.new_tensor(scale), x, x, value=0.044715 * scale).mul_(x)
    return twice_u.sigmoid_().mul_(x)


def quick_activations(model: nn.Module) -> AbstractContextManager[None]:
    def forward(module: nn.Module, x: Tensor) -> Any:
        suits = (x.dtype, x.device.type, x.requires_grad) == (torch.float32, "cpu", False)
        return gelu_by_sigmoid(x) if suits else type(module).forward(module, x)

    found = [m for m in model.modules() if type(m) is GELUTanh and "forward" not in vars(m)]
    return holding([((vars(m), "forward"), partial(forward, m)) for m in found])
