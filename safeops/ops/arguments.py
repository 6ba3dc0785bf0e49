"""Refuses wrong arguments before any launch, in the caller's own words."""

import operator

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int64, torch.int32)
INTEGER_DTYPES = (*INDEX_DTYPES, torch.int16, torch.int8, torch.uint8)
REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def require_tensor(op: str, name: str, value: object, *, least_dims: int = 0) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{op}: {name} must be a dense tensor, not a sparse, nested or quantized one")
    if value.dim() < least_dims:
        raise ValueError(f"{op}: {name} must have at least {least_dims} dimensions, but has shape {tuple(value.shape)}")


def require_dtype(op: str, name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], hint: str = "") -> None:
    require_tensor(op, name, value)
    if value.dtype not in dtypes:
        *most, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{op}: {name} must be {', '.join(most)} or {last}, not {value.dtype}{hint}")


def require_dims(op: str, name: str, value: Tensor, dims: int, axes: str) -> None:
    if value.dim() != dims:
        raise ValueError(f"{op}: {name} must be {dims}-D, {axes}, but has shape {tuple(value.shape)}")


def require_index(op: str, name: str, index: Tensor, data_name: str, data: Tensor) -> None:
    """A 1-D index that goes with `data`."""
    require_dtype(op, name, index, INDEX_DTYPES)
    require_dims(op, name, index, 1, "a list of indices")
    require_same_device(op, name, index, data_name, data)


def require_same_device(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{op}: {name} is on {value.device} and {other_name} on {other.device}, but they must be on the same device"
        )


def integer(op: str, name: str, value: int, *, least: int = -(2**63)) -> int:
    """Also takes NumPy's integers and, at the cost of a wait, a tensor with one element."""
    if not isinstance(value, int | torch.SymInt):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{op}: {name} must be an integer, not {type(value).__name__}") from None
    if value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, not {value}")
    if isinstance(value, int) and not torch.compiler.is_dynamo_compiling() and value >= 2**63:
        raise ValueError(f"{op}: {name} must fit in 64 bits, not {value}")
    return value


def ignored_values(op: str, ignore: object, most: int) -> tuple[int, ...]:
    if ignore is None:
        return ()
    several = ignore if isinstance(ignore, tuple | list | set | frozenset) else (ignore,)
    values = tuple(integer(op, "ignore", value) for value in several)
    if len(values) > most:
        raise ValueError(f"{op}: ignore takes at most {most} values, not {len(values)}")
    return values
