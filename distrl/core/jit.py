"""Compiles functions of arrays to machine code with numba, which needs no compiler on the machine."""

import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar, cast

from distrl.core.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def require_numba() -> None:
    if importlib.util.find_spec("numba") is None:
        raise InputError("Tree search and the built-in games need a package. Run `pip install numba`.")


def kernel(function: Function) -> Function:
    """Compile with numba. Its cache only notices changes to the function's file, so keep callees there."""
    require_numba()
    import numba

    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # no directory for the cache can be written
        return cast(Function, numba.njit(function, **options))
