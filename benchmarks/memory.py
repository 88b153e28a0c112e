"""Peak memory, on Linux."""

import re
from pathlib import Path


def own_peak_gb() -> float:
    """This process's. `getrusage` would start from the peak of the process that spawned it."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
