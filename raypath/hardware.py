"""Detects bfloat16 hardware, and sets up mixed precision and memory allocation for speed."""

import ctypes
import platform

import torch

# glibc's numbers for two parameters of `mallopt`.
_M_TRIM_THRESHOLD = -1  # how much freed memory is kept
_M_MMAP_THRESHOLD = -3  # the largest block that is taken from that memory
_MALLOC_BYTES = {_M_TRIM_THRESHOLD: 256 << 20, _M_MMAP_THRESHOLD: 32 << 20}


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def mixed_precision(device: torch.device, *, wanted: bool = True) -> torch.autocast:
    """Returns a context that computes in bfloat16, if that is wanted and the device has it in hardware."""
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_bf16(device))


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse. Call it only in a process that belongs to raypath.

    Without it, a tenth of the time goes on page faults for each batch's activations.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_bytes in _MALLOC_BYTES.items():
            ctypes.CDLL(None).mallopt(parameter, size_bytes)
