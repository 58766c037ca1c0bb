"""Records the operators that a function of small tensors runs, and then runs only those.

Modules, `vmap` and autograd take several times as long as the arithmetic, and do the same at every call. torch's own
tracers import its compiler, which takes longer than a small run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Sequence[Tensor]]


class Replayed:
    """A function whose tensors have the same shapes and strides in every call, and which changes none of them.

    It must read them only through torch's operators, as `vmap` also demands. The first call is recorded, and the
    second checks the record. If that fails, the function itself runs from then on.
    """

    def __init__(self, function: Function) -> None:
        self._function, self._run = function, self._record

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._run(*tensors)

    def _record(self, *tensors: Tensor) -> Sequence[Tensor]:
        with _Recorder(tensors) as recorder:
            results = self._function(*tensors)
        self._tape, self._run = recorder.tape(results), self._check
        return results

    def _check(self, *tensors: Tensor) -> Sequence[Tensor]:
        results = self._function(*tensors)
        pairs = zip(results, self._tape(*tensors), strict=True)
        same = all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
        self._run = self._tape if same else self._function
        return results


class _Call(NamedTuple):
    """An operator, with places in the tape's list of values. An argument that is a list of tensors has a list."""

    operator: Any
    arguments: list[Any]
    named: dict[str, Any]
    results: int | list[int]


class _Tape(NamedTuple):
    constants: list[Any]
    """The list of values at the start. The function's arguments go in its first places."""
    calls: list[tuple[Callable[..., Any], list[Any], dict[str, Any], int | list[int], list[int]]]
    """Each also has the places that no later call reads. Their memory is then used again while it is in the cache."""
    results: list[int]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        values = [*tensors, *self.constants[len(tensors) :]]
        with torch.inference_mode():
            for operator, arguments, named, results, spent in self.calls:
                given = [values[at] if type(at) is int else [values[one] for one in at] for at in arguments]
                found = operator(*given, **(named and {name: values[at] for name, at in named.items()}))
                if isinstance(results, int):
                    values[results] = found
                else:
                    for at, one in zip(results, found, strict=True):
                        values[at] = one
                for at in spent:
                    values[at] = None
        return [values[at].clone() for at in self.results]


class _Recorder(TorchDispatchMode):
    """Sees the operators below `vmap` and autograd, with plain tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._constants, self._calls = list[Any](), list[_Call]()
        self._places, self._bases = dict[int, int](), dict[int, Tensor]()
        # Held, so that no two tensors have the same id.
        self._seen = list[Any]()
        for tensor in tensors:
            self._made(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = operator(*args, **(kwargs or {}))
        views = found if isinstance(found, list | tuple) else [found]
        if (operator.is_view or operator is torch.ops.aten._unsafe_view.default) and self._are_views(views, args[0]):
            for view in views:
                self._add_view(view, args[0])
            return found
        if operator is torch.ops.aten.lift_fresh.default:
            # A literal, which later operators may change in place.
            operator, args = torch.ops.aten.clone.default, [found.clone()]
        arguments = [list(map(self._place, one)) if _has_tensors(one) else self._place(one) for one in args]
        named = {name: self._place(one) for name, one in (kwargs or {}).items()}
        results = list(map(self._made, found)) if isinstance(found, list | tuple) else self._made(found)
        self._calls.append(_Call(operator._op, arguments, named, results))
        return found

    def tape(self, results: Sequence[Tensor]) -> _Tape:
        needed, calls = set(places := list(map(self._place, results))), []
        for operator, arguments, named, made in reversed(self._calls):
            if operator is _view and needed.isdisjoint(_flat([made])):
                continue
            touched = _flat([*arguments, *named.values(), made])
            calls.append((operator, arguments, named, made, list(touched - needed)))
            needed |= touched
        return _Tape(self._constants, calls[::-1], places)

    def _are_views(self, views: Sequence[Tensor], of: Tensor) -> bool:
        return id(of) in self._places and all(one.dtype == of.dtype and not one.is_complex() for one in views)

    def _add_view(self, view: Tensor, of: Tensor) -> None:
        """Most operators only make a view. A chain of them becomes one step from the tensor that owns the memory."""
        base = self._bases[id(view)] = self._bases.get(id(of), of)
        layout = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        self._calls.append(_Call(_view, [self._place(base), self._place(layout)], {}, self._made(view)))

    def _made(self, value: Any) -> int:
        self._seen.append(value)
        self._constants.append(None)
        if isinstance(value, Tensor):
            self._places[id(value)] = len(self._constants) - 1
        return len(self._constants) - 1

    def _place(self, value: Any) -> int:
        if isinstance(value, Tensor) and id(value) in self._places:
            return self._places[id(value)]
        self._constants.append(value)
        return len(self._constants) - 1


def _view(base: Tensor, layout: tuple[torch.Size, tuple[int, ...], int]) -> Tensor:
    return base.as_strided(layout[0], layout[1], layout[2] + base.storage_offset())


def _has_tensors(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(one, Tensor) for one in argument)


def _flat(places: list[Any]) -> set[int]:
    return {at for one in places for at in (one if isinstance(one, list) else [one])}
