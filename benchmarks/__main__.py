"""`make bench`: runs each comparison of speed and scale in turn. Name some to run only those."""

import os
import subprocess
import sys
import time

COMPARISONS = (
    *("tile_reading", "slide_features", "bag_epochs", "report_ocr", "prepare_rerun"),
    *("slide_scaling", "cohort_scaling", "job_scaling", "device_steps"),
)

if not os.environ.get("RAYPATH_TEST_DATA"):
    sys.exit("The slides and reports are made of real files. Set RAYPATH_TEST_DATA; see docs/benchmarks.md#data.")
failed = []
for name in sys.argv[1:] or COMPARISONS:
    print(f"\n== {name}", flush=True)
    started_s = time.monotonic()
    failed += [name] * bool(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode)
    print(f"({time.monotonic() - started_s:.0f} s)", flush=True)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
