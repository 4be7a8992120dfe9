"""VCD's distortion: the forward process of a diffusion model."""

import math

import torch
from torch import Tensor

NOISE_STEPS = 1000


def noise_weights(step: int) -> tuple[float, float]:
    """The weights of the image and of the noise after `step` steps of a sigmoid schedule."""
    ramp = torch.linspace(-6, 6, NOISE_STEPS, dtype=torch.float64, device="cpu").sigmoid()
    signal = float((1 - (1e-5 + (0.005 - 1e-5) * ramp))[: step + 1].prod())
    return math.sqrt(signal), math.sqrt(1 - signal)


def add_noise(pixels: Tensor, step: int, seed: int) -> Tensor:
    """The noise depends on the seed and the shape alone, so it is the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(pixels.shape, generator=generator, dtype=torch.float32, device="cpu")
    kept, added = noise_weights(step)
    return kept * pixels + added * noise.to(pixels)
