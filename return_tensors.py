"""Token ids in the form that a caller asks for."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

from sql_env.errors import UsageError

ReturnTensors = Literal["auto", "pt", "np"] | None


@cache
def converter(return_tensors: ReturnTensors) -> Callable[[Iterable[int]], Any]:
    """A function from ids to a new list, or to a new 1-D int64 array or tensor."""
    if return_tensors is None:
        return list
    if return_tensors not in ("auto", "pt", "np"):
        raise UsageError(f"return_tensors must be 'auto', 'pt', 'np' or None: {return_tensors!r}")

    import numpy

    def to_array(ids: Any) -> Any:
        return numpy.array(ids, dtype=numpy.int64)

    if return_tensors == "np":
        return to_array
    if find_spec("torch") is None:
        if return_tensors == "pt":
            raise UsageError("return_tensors='pt' needs torch: install this package's torch extra")
        return to_array

    import torch

    return lambda ids: torch.from_numpy(to_array(ids))
