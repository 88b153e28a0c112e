"""What a device can do, and how to get that from it."""

import ctypes
import platform

import torch

# By mallopt's numbers: how much freed memory is kept, and the largest block that is taken from it.
_MALLOC_BYTES = {-1: 256 << 20, -3: 32 << 20}


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixed_precision(device: torch.device, *, wanted: bool = True) -> torch.autocast:
    """Computes in bfloat16 where the hardware does."""
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bf16(device))


def keep_freed_memory() -> None:
    """For a process of raypath's own. Else a tenth of its time goes on faulting each batch's activations in anew."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_bytes in _MALLOC_BYTES.items():
            ctypes.CDLL(None).mallopt(parameter, size_bytes)
