"""What the benchmark times for each op: our forms, the rival backends, and other projects' kernels, the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triton_qsa.backends import BACKENDS, TORCH, TRITON, rivals
from triton_qsa.backends.backend import Backend
from triton_qsa.bench import attention, backward, indexer
from triton_qsa.bench.inputs import Call, Inputs, UnsuitedError
from triton_qsa.core.attention.op import ATTENTION
from triton_qsa.core.backward.op import BACKWARD
from triton_qsa.core.indexer.op import INDEXER

SUITES = {INDEXER: indexer.SUITE, ATTENTION: attention.SUITE, BACKWARD: backward.SUITE}  # In a layer's order.


def _tried(prepare: Callable[[Any], Call], inputs: Inputs) -> Call:
    """SGLang imports its kernels, and they check their arguments, only when called."""
    call = prepare(inputs)
    call()
    return call


def _rival(op: str, backend: Backend, inputs: Inputs) -> Call:
    if reason := backend.absence():
        raise UnsuitedError(reason)
    return list(SUITES[op].ours.values())[0 if backend.forms else -1](backend.name, inputs)


def peers(op: str, device_type: str) -> dict[str, Callable[[Inputs], Call]]:
    return {name: partial(_tried, prepare) for name, prepare in SUITES[op].peers.get(device_type, {}).items()}


def is_ours(name: str) -> bool:
    return name.endswith(" op") or name in (backend.label or backend.name for backend in BACKENDS.values())


def contenders(op: str, device_type: str) -> dict[str, Callable[[Inputs], Call]]:
    """Each makes a call from the inputs. Ours come first."""
    forms, backend = SUITES[op].ours, TRITON if device_type in BACKENDS[TRITON].device_types else TORCH
    return {
        **{f"{backend} {name} op": partial(form, backend) for name, form in forms.items()},
        **{r.label or r.name: partial(_rival, op, r) for r in rivals(op, device_type)},
        **peers(op, device_type),
    }
