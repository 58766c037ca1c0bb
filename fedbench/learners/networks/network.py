"""A `torch.nn.Module` as a function of one flat tensor, which keeps nothing from one call to the next.

The tensor holds the trainable parameters, tied ones once, and then the buffers of floats that a `state_dict` has, such
as batch norm's statistics. Frozen parameters are not in it, nor the buffers of layers that stay in evaluation mode:
every silo builds the same ones, from a fixed seed. The other buffers, such as counters, are a silo's `notes`.
"""

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.held_objects import held_by
from fedbench.learners.networks.inputs import Inputs, described, outputs_of, tensors_in
from fedbench.learners.networks.modes import set_training_modes
from fedbench.learners.on_cuda import placed
from fedbench.learners.seeding import draws_in, is_generator, seeded
from fedbench.utils.batching import outside_batching
from fedbench.utils.errors import FedbenchError, listed

MAX_WEIGHTS = 500_000_000
_MOST_KEPT_WEIGHTS = 2_000_000
HEAD = "<head>"
"""Stands for the output layer's input, among the names of layers."""
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)

Masks = Callable[[int, float, torch.Size], Tensor]
"""Takes the number of a pass's call of `nn.Dropout`, its share and its input's shape, and returns its mask."""


def dropout_mask(draws: Tensor, share: float) -> Tensor:
    """Return dropout's factors, from these uniform draws."""
    return (draws >= share).double().mul_(1 / (1 - share))


class NetworkError(FedbenchError):
    """A user's network cannot do what is asked of it. The message names its file."""


class Pass(NamedTuple):
    outputs: Tensor
    activation: Tensor | None
    given_buffers: Tensor
    """The buffers as they came, at the end of the weights."""
    buffers: list[Tensor]
    """The buffers as the pass left them."""


class Network:
    def __init__(
        self, build: Callable[[], nn.Module], example: Inputs, architecture: Architecture, device: torch.device
    ) -> None:
        """`example` is a batch of inputs, whose floats have the type that the network is to compute in."""
        self.called, self._all_buffers, self.device = architecture.called, architecture.all_buffers, device
        self.dtype = next((one.dtype for one in tensors_in(example) if one.is_floating_point()), torch.float32)
        self._build, self._example = build, example
        self._module = self._built(0)
        flat = self._flat_tensors(self._module)
        self._shapes = [tensor.shape for tensor in flat]
        self._sizes = [tensor.numel() for tensor in flat]
        self.size, self._parameters = sum(self._sizes), sum(tensor.requires_grad for tensor in flat)
        self.trainable = sum(self._sizes[: self._parameters])
        if not 0 < self.trainable <= MAX_WEIGHTS:
            raise NetworkError(
                f"{self.called} has {self.trainable:,} weights to train, and needs from 1 to {MAX_WEIGHTS:,}."
            )
        self._head, self.squashing = self._traced()
        self._layers = dict(placed(self._module, device).named_modules())
        self._places = self._places_of(self._flat_tensors(self._module))
        self._as_built = [(layer, dict(vars(layer))) for layer in self._layers.values()]
        self._held = [layer for layer in self._layers.values() if not layer.training]
        self._masks: dict[str, Tensor] = {}
        self._initial: dict[int, Tensor] = {}
        self.recorded: dict[Any, Any] = {}
        """The passes that `stacked` has recorded, by the shapes of their inputs."""
        shared = {id(owner[key]) for places in self._places for owner, key in places}
        self._first_notes = {name: one for name, one in self._module.named_buffers() if id(one) not in shared}

    def initial_weights(self, seed: int) -> Tensor:
        if (found := self._initial.get(seed)) is None:
            found = torch.cat([tensor.detach().reshape(-1) for tensor in self._flat_tensors(self._built(seed))])
            # Every arm and candidate of a repeat starts from them, and building takes longer than a small round.
            if (len(self._initial) + 1) * self.size <= _MOST_KEPT_WEIGHTS:
                self._initial[seed] = found
        return found.clone() if seed in self._initial else found

    def frozen(self) -> list[Tensor]:
        """Return the tensors that every silo builds for itself, and that training leaves as they are."""
        buffers = (buffer for layer in self._held for buffer in layer.buffers(recurse=False))
        return [*(parameter for parameter in self._module.parameters() if not parameter.requires_grad), *buffers]

    def notes(self) -> dict[str, Tensor]:
        """Return the notes with which a silo starts."""
        return dict(self._first_notes)

    def module_with(self, weights: Tensor) -> nn.Module:
        """Return a new module that holds these weights, in evaluation mode."""
        module = self._built(0)
        with torch.no_grad():
            for tensor, own in zip(self._flat_tensors(module), weights.split(self._sizes), strict=True):
                tensor.copy_(own.view_as(tensor))
        return module.eval()

    def has_part(self, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name, _ in self._module.named_parameters())

    def part(self, name: str) -> Tensor:
        if name not in self._masks:
            chosen = self._tensors_of(name)
            flags = [id(owner[key]) in chosen for (owner, key), *_ in self._places]
            with outside_batching():
                self._masks[name] = torch.tensor(flags).repeat_interleave(torch.tensor(self._sizes))
        return self._masks[name]

    def run(
        self,
        weights: Tensor,
        x: Inputs,
        notes: dict[str, Tensor] | None = None,
        *,
        masks: Masks | None = None,
        layer: str | None = None,
        measuring: int = 0,
    ) -> Pass:
        """Make one pass, in training mode if there are `notes` to update. `nn.Dropout` takes any `masks`.

        `measuring` counts the batches so far, if batch norm is only to take the mean of their statistics.
        """
        if weights.shape != (self.size,):
            raise FedbenchError(f"The weights have shape {tuple(weights.shape)}, not {(self.size,)}.")
        # One split, because the gradient of each slice would be as long as all the weights.
        *flat, given = weights.split([*self._sizes[: self._parameters], self.size - self.trainable])
        if len(given):
            # Adding a zero of the inputs' kind lets batched inputs update buffers that all repeats share.
            own = given.detach() + (x if isinstance(x, Tensor) else given).new_zeros((), dtype=self.dtype)
            flat += [part.clone() for part in own.split(self._sizes[self._parameters :])]
        parts = [part.view(shape) if len(shape) != 1 else part for part, shape in zip(flat, self._shapes, strict=True)]
        seen: list[Tensor] = []
        with self._holding(parts, self.notes() if notes is None else notes) as stack:
            self._module.train(notes is not None)
            for held in self._held:
                held.training = False
            if masks is not None or measuring:
                self._rewire(masks, measuring)
            if layer is not None:
                stack.enter_context(self._watch(layer, seen))
            outputs = self._call(self._module, x)
            buffers = [owner[key] for (owner, key), *_ in self._places[self._parameters :]]
        if layer is not None and not seen:
            raise NetworkError(f"{self.called} never calls its layer {layer!r}.")
        return Pass(outputs, seen[-1] if seen else None, given, buffers)

    def dropouts(self, weights: Tensor, x: Tensor) -> list[tuple[float, torch.Size]] | None:
        """Return the share and shape of each `nn.Dropout` in a pass, or None if it draws from Python or NumPy."""
        found = []

        def noted(_: int, share: float, shape: torch.Size) -> Tensor:
            found.append((share, shape))
            return torch.ones(shape)

        draws = draws_in(lambda: self.run(weights, x.clone(), self.notes(), masks=noted))
        return None if draws or self._holds_generator else found

    @cached_property
    def _holds_generator(self) -> bool:
        return any(map(is_generator, held_by(self._module)))

    def has_negative_variance(self, weights: Tensor) -> Tensor:
        return (weights[self.part("<variances>")] < 0).any()

    @contextmanager
    def _holding(self, parts: list[Tensor], notes: dict[str, Tensor]) -> Iterator[ExitStack]:
        """Puts these tensors in the module, and afterwards all as it was built, plain attributes too."""
        kept = [(owner, dict(owner)) for layer, _ in self._as_built for owner in (layer._parameters, layer._buffers)]
        located = {name: (self._layers[name.rpartition(".")[0]], name.rpartition(".")[2]) for name in notes}
        try:
            for places, part in zip(self._places, parts, strict=True):
                for owner, key in places:
                    owner[key] = part
            for name, note in notes.items():
                located[name][0]._buffers[located[name][1]] = note.clone()
            with ExitStack() as stack:
                yield stack
            notes |= {name: getattr(layer, key).detach() for name, (layer, key) in located.items()}
        finally:
            for owner, before in itertools.chain(kept, ((vars(layer), own) for layer, own in self._as_built)):
                owner.clear()
                owner.update(before)

    def _rewire(self, masks: Masks | None, measuring: int) -> None:
        calls = itertools.count()

        def dropout(share: float) -> Callable[[Tensor], Tensor]:
            assert masks is not None
            return lambda x: x * masks(next(calls), share, x.shape).to(x)

        for layer in self._layers.values():
            if measuring and isinstance(layer, _BATCH_NORM) and layer not in self._held:
                layer.training, layer.momentum = True, 1 / measuring
            elif masks is not None and type(layer) is nn.Dropout and layer.training and 0 < layer.p < 1:
                vars(layer)["forward"] = dropout(layer.p)

    def _watch(self, name: str, seen: list[Tensor]) -> Any:
        if name == HEAD:
            return self._layers[self._head].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        if name not in self._layers:
            raise self._no_layer(name)
        # A copy, because the next layer may work in place.
        return self._layers[name].register_forward_hook(lambda _, inputs, output: seen.append(output.clone()))

    def _call(self, module: nn.Module, x: Inputs) -> Tensor:
        try:
            outputs = outputs_of(module, x)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise NetworkError(f"{self.called} failed on {described(x)}: {cause}") from error
        if not isinstance(outputs, Tensor):
            raise NetworkError(
                f"{self.called} must return one tensor or a dict with logits, not {type(outputs).__name__}."
            )
        return outputs

    def _built(self, seed: int) -> nn.Module:
        with outside_batching(), seeded(seed):
            module = self._build()
            if not isinstance(module, nn.Module):
                raise NetworkError(f"{self.called} must be a torch.nn.Module, not {type(module).__name__}.")
            module = module.to("cpu", self.dtype)
            if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
                modes = {layer: layer.training for layer in module.modules()}
                self._call(module.eval(), self._example)
                for layer, training in modes.items():
                    layer.training = training
        return set_training_modes(module)

    def _traced(self) -> tuple[str, str | None]:
        """The last layer with weights that a pass calls, and "sigmoid" or "softmax" if the outputs went through one."""
        order: list[str] = []
        module = self._built(0).eval()
        for name, layer in module.named_modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                layer.register_forward_hook(lambda *_, name=name: order.append(name))
        with outside_batching(), seeded(0), torch.enable_grad():
            outputs = self._call(module, self._example)
        self.output_shape, step = tuple(outputs.shape), outputs.grad_fn
        while step is not None and step.name().startswith(("View", "Squeeze", "Unsqueeze", "Reshape", "Select")):
            step = step.next_functions[0][0]
        kind = step.name().lower() if step else ""
        last = next((name for name in reversed(order) if name), "")
        return last, next((name for name in ("sigmoid", "softmax") if kind.startswith(name)), None)

    def _flat_tensors(self, module: nn.Module) -> list[Tensor]:
        training = (layer for layer in module.modules() if layer.training or self._all_buffers)
        stored = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        stored &= {id(buffer) for layer in training for buffer in layer.buffers(recurse=False)}
        floats = (buffer for buffer in module.buffers() if id(buffer) in stored and buffer.is_floating_point())
        # An infinite buffer is a mask, and has no mean.
        buffers = [buffer for buffer in floats if buffer.isfinite().all()]
        return [*(parameter for parameter in module.parameters() if parameter.requires_grad), *buffers]

    def _places_of(self, tensors: list[Tensor]) -> list[list[tuple[dict[str, Any], str]]]:
        """Each tensor's dictionaries and keys in the module. A tied one has several."""
        places: dict[int, list[tuple[dict[str, Any], str]]] = {id(tensor): [] for tensor in tensors}
        for layer in self._layers.values():
            for owner in (layer._parameters, layer._buffers):
                for key, tensor in owner.items():
                    places.get(id(tensor), []).append((owner, key))
        return list(places.values())

    def _tensors_of(self, name: str) -> set[int]:
        everything: Mapping[str, Tensor] = self._module.state_dict(keep_vars=True)
        if name == "buffers":
            return set(map(id, self._module.buffers()))
        if name == "intercepts":
            return {id(one) for key, one in self._layers[self._head]._parameters.items() if key == "bias"}
        if name == "<variances>":
            return {id(tensor) for key, tensor in everything.items() if key.endswith("running_var")}
        if name in ("head", "norms"):
            norms = [layer for layer in self._layers.values() if isinstance(layer, _NORMS)]
            layers = norms if name == "norms" else [self._layers[self._head]]
            return {id(one) for layer in layers for one in (*layer._parameters.values(), *layer._buffers.values())}
        patterns = (name, f"{name}.*")
        found = {id(one) for key, one in everything.items() if any(fnmatch.fnmatchcase(key, own) for own in patterns)}
        if not found:
            raise self._no_layer(name)
        return found

    def _no_layer(self, name: str) -> NetworkError:
        return NetworkError(f"{self.called} has no layer {name!r}. It has {listed(list(self._layers)[1:], 30)}.")
