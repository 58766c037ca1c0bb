"""Choosing the layers of a network that train, and those that stay in evaluation mode."""

from collections.abc import Iterator

from torch import nn


def set_training_modes(module: nn.Module) -> nn.Module:
    """Put a newly built network in training mode, but for the layers that its author meant to hold still."""
    held = [(layer, layer.training) for part in _held_parts(module, False) for layer in part.modules()]
    module.train()
    for layer, training in held:
        layer.training = layer.training and training
    return module


def _held_parts(module: nn.Module, parent_trains: bool) -> Iterator[nn.Module]:
    """Yield the frozen parts in evaluation mode, and the single layers that were put in it one by one.

    The mode alone shows no intent, since pretrained networks are often loaded in it, and are then fine-tuned.
    """
    tensors, children = [*module.parameters(), *module.buffers()], list(module.children())
    frozen = bool(tensors) and not any(tensor.requires_grad for tensor in tensors)
    if not module.training and (frozen or (parent_trains and not children)):
        yield module
    else:
        for child in children:
            yield from _held_parts(child, module.training)
