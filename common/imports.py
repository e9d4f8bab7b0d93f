"""For the modules that load torch."""

import contextlib
import gc
import importlib
import os
from collections.abc import Iterator
from typing import Any

# OpenMP reads this once, as torch loads it. At its default, idle threads spin on the cores that the kernels need.
_SPIN_VARIABLE, _SPINS = "GOMP_SPINCOUNT", "3000"


@contextlib.contextmanager
def loading_torch() -> Iterator[None]:
    """Around whatever may load it. No garbage is collected meanwhile, which would take a fifth of the time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        if not {_SPIN_VARIABLE, "OMP_WAIT_POLICY"} & os.environ.keys():
            os.environ[_SPIN_VARIABLE] = _SPINS
            stack.callback(os.environ.pop, _SPIN_VARIABLE, None)
        yield


def quick_import(name: str) -> Any:
    with loading_torch():
        return importlib.import_module(name)
