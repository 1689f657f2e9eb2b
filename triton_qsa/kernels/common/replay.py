"""Works out a call's launches once for each layout of its tensors. Later calls only allocate and launch.

A model's layers all make the same call, and working it out takes several times longer than repeating it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from triton_qsa.kernels.common import launcher, packing
from triton_qsa.kernels.common.workspace import Buffer

Results = TypeVar("Results", bound=tuple[Tensor | None, ...])


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]  # With None for each tensor.
    tensors: dict[str, int]  # Each one's place among the inputs, results, buffers and views.


class Recording(NamedTuple):
    results: list[tuple[torch.Size, torch.dtype] | None]
    buffers: packing.Packing
    views: list[tuple[int, Tensor]]  # Each with the place of the input or result that it is a view of.
    launches: list[Launch]


def run(function: Callable[..., Results], call: tuple[Any, ...], *settings: Any) -> Results:
    """Does what `function(call, *settings)` would do. `call` is a named tuple, whose tensors are the inputs.

    The function gets tensors that have no data. It may allocate, take views of its inputs and results, and launch.
    Any other work on a tensor would be lost.
    """
    tensors: list[Any] = []
    recording = record(function, _describe(call, tensors), *settings)
    like, launch = tensors[0], launcher.current()
    results = [own and like.new_empty(own[0], dtype=own[1]) for own in recording.results]
    tensors += results + packing.allocate(recording.buffers, like)
    tensors += [_view(tensors[place], view) for place, view in recording.views]
    for kernel, programs, arguments, places in recording.launches:
        launch(kernel, programs, arguments | {name: tensors[place] for name, place in places.items()})
    return cast(Results, tuple(results))


def _describe(x: Any, tensors: list[Tensor]) -> Any:
    """All that a launcher can know of `x`, in a form that can be hashed. It adds the tensors to the list."""
    if isinstance(x, Tensor):
        tensors.append(x)
        return Tensor, x.shape, x.stride(), x.dtype
    return (type(x), *[_describe(field, tensors) for field in x]) if isinstance(x, tuple) else x


def _without_data(description: Any, tensors: list[Tensor]) -> Any:
    """The reverse of `_describe`."""
    if not isinstance(description, tuple):
        return description
    kind, *fields = description
    if kind is not Tensor:
        return kind(*(_without_data(field, tensors) for field in fields))
    tensors.append(torch.empty_strided(fields[0], fields[1], dtype=fields[2], device="meta"))
    return tensors[-1]


def _view(x: Tensor, view: Tensor) -> Tensor:
    return x.view(view.dtype).as_strided(view.shape, view.stride(), x.storage_offset() + view.storage_offset())


def _pointer(x: Tensor) -> tuple[Any, ...]:
    """All that a kernel knows of a tensor."""
    return x.untyped_storage(), x.storage_offset(), x.dtype


@lru_cache(maxsize=512)
def record(function: Callable[..., Any], description: Any, *settings: Any) -> Recording:
    known: list[Any] = []
    made: list[tuple[Any, int, dict[str, Any]]] = []
    with launcher.launching_with(lambda *launch: made.append(launch)):
        results = function(_without_data(description, known), *settings)
    known += results

    places = {_pointer(x): place for place, x in enumerate(known) if x is not None}
    owners = {storage: place for (storage, _, _), place in places.items()}
    lives: dict[Any, tuple[Buffer, list[int]]] = {}
    views = {}
    for number, (_, _, arguments) in enumerate(made):
        for name, x in arguments.items():
            if not isinstance(x, Tensor) or _pointer(x) in places:
                continue
            if x.untyped_storage() in owners:
                views[_pointer(x)] = owners[x.untyped_storage()], x
            else:
                assert x.nbytes == x.untyped_storage().nbytes(), f"{name} is a view of the workspace"
                lives.setdefault(_pointer(x), (Buffer(name, x.shape, x.dtype), []))[1].append(number)
    places |= {pointer: place for place, pointer in enumerate([*lives, *views], len(known))}

    launches = []
    for kernel, programs, arguments in made:
        tensors = {name: places[_pointer(x)] for name, x in arguments.items() if isinstance(x, Tensor)}
        launches.append(Launch(kernel, programs, arguments | dict.fromkeys(tensors), tensors))
    shapes = [None if x is None else (x.shape, x.dtype) for x in results]
    return Recording(shapes, packing.pack(lives.values()), list(views.values()), launches)
