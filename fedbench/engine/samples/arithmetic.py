"""Telling whether two machines round a network's sums alike, so that a rerun can be held to the last digit."""

import hashlib

import torch
from torch.nn import functional


def arithmetic_of(device: str) -> str:
    """A hash of a small network's gradient there. It follows the processor, torch's build and its threads."""
    generator = torch.Generator().manual_seed(0)
    shapes = ((16, 8, 24, 24), (16, 8, 3, 3), (16 * 22 * 22, 5))
    x, *weights = (torch.rand(shape, generator=generator).sub(0.5).to(device).requires_grad_() for shape in shapes)
    hidden = functional.batch_norm(functional.conv2d(x, weights[0]), None, None, training=True)
    gradients = torch.autograd.grad((hidden.sigmoid().flatten(1) @ weights[1]).logsumexp(1).sum(), weights)
    digest = hashlib.sha256(b"".join(gradient.cpu().numpy().tobytes() for gradient in gradients))
    return f"{device}, {torch.get_num_threads()} threads, {digest.hexdigest()[:12]}"
