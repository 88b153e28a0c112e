"""Measures peak memory, on Linux."""

import re
from pathlib import Path


def peak_memory_gb() -> float:
    """Returns this process's peak memory. `getrusage` would start from the peak of the process that spawned it."""
    [peak_kib] = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kib) * 1024 / 1e9
