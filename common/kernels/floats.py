"""bf16, which numpy and numba lack. Kernels hold floats as their bits: uint16 for bf16 and uint32 for fp32."""

import numba
import numpy as np
import torch

kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@numba.njit(inline="always")
def to_bits(value: float, itemsize: int) -> np.uint32:
    """Rounds ties to even."""
    bits = np.float32(value).view(np.uint32)
    if itemsize == 4:
        return bits
    return np.uint32(np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16))


@numba.njit(inline="always")
def from_bits(bits: int, itemsize: int) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(32 - 8 * itemsize)).view(np.float32)


@kernel
def store(values: np.ndarray, out: np.ndarray) -> None:
    """Flat float32 to bits."""
    for k in range(len(out)):
        out[k] = to_bits(values[k], out.itemsize)


@kernel
def load(bits: np.ndarray, out: np.ndarray) -> None:
    """Flat bits to float32."""
    for k in range(len(out)):
        out[k] = from_bits(bits[k], bits.itemsize)


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    """A view of an fp32 or bf16 CPU tensor."""
    return tensor.detach().view(torch.uint32 if tensor.dtype == torch.float32 else torch.uint16).numpy()


def cast_into(source: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Between fp32 and bf16 on a CPU, where torch's own cast of a large weight costs more than multiplying by it."""
    if out.dtype == torch.bfloat16:
        store(source.detach().numpy().reshape(-1), bits_of(out).reshape(-1))
    else:
        load(bits_of(source).reshape(-1), out.numpy().reshape(-1))
    return out


def working_dtype() -> torch.dtype:
    """What layers compute in on the CPU at this moment."""
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
