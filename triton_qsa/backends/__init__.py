"""The registry of backends. Each is one file here, and one line below.

Two have a fixed role. TRITON is the one that is tuned, and TORCH is the last resort, which declines nothing. Any other
is a *rival*: `check` checks it, `tune` and `bench` time it, and a table may prefer it to our kernels.
"""

from triton_qsa.backends import cann, gbsa, torch, triton
from triton_qsa.backends.backend import Backend

# In the order in which "auto" tries them where no table speaks.
BACKENDS = {
    backend.name: backend
    for backend in (
        triton.BACKEND,
        gbsa.BACKEND,
        cann.BACKEND,
        torch.BACKEND,
    )
}
TRITON, TORCH = triton.BACKEND.name, torch.BACKEND.name


def is_rival(name: str) -> bool:
    return name in BACKENDS and name not in (TRITON, TORCH)


def rivals(op: str, device_type: str) -> list[Backend]:
    """Those that "auto" may choose for an op on such a device."""
    return [b for name, b in BACKENDS.items() if is_rival(name) and op in b.ops and device_type in b.device_types]
