"""Telling whether two machines round a network's sums alike, so that a rerun can be held to the last digit."""

import hashlib
import re

import torch
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from torch.nn import functional


def arithmetic_of(device: str) -> str:
    """A hash of a small network's gradient there. It follows the processor, torch's build and its threads."""
    generator = torch.Generator().manual_seed(0)
    shapes = ((16, 8, 24, 24), (16, 8, 3, 3), (16 * 22 * 22, 5))
    x, *weights = (torch.rand(shape, generator=generator).sub(0.5).to(device).requires_grad_() for shape in shapes)
    hidden = functional.batch_norm(functional.conv2d(x, weights[0]), None, None, training=True)
    gradients = torch.autograd.grad((hidden.sigmoid().flatten(1) @ weights[1]).logsumexp(1).sum(), weights)
    digest = hashlib.sha256(b"".join(gradient.cpu().numpy().tobytes() for gradient in gradients))
    # Two processors can agree on this network, and still differ on a larger one.
    digest.update(f"{get_host_cpu_name()} {get_host_cpu_features().flatten()}".encode())
    return f"{device}, {torch.get_num_threads()} threads, {digest.hexdigest()[:12]}"


def threads_in(arithmetic: object) -> int:
    """Return the number of threads that `arithmetic_of` recorded, or else this process's."""
    stated = re.search(r", ([1-9][0-9]?) threads,", str(arithmetic))
    return int(stated[1]) if stated else torch.get_num_threads()
