"""A dry run's estimates of peak memory and of time, beside those of the real run.

    python -m benchmarks.needs SOURCE --quant Q4_K_M --calibrate wiki.valid.txt

The arguments are those of `q7x2 convert`, without `-o`. The run is a whole process with an empty
compilation cache, and memory is the peak of Linux's RssAnon, which leaves out mapped files.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.conversion import measure

if __name__ == "__main__":
    command = [sys.executable, "-m", "q7x2", "convert", *sys.argv[1:]]
    dry_run = subprocess.run([*command, "--dry-run", "--json"], stdout=subprocess.PIPE, check=True)
    forecast = json.loads(dry_run.stdout)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        seconds, peak = measure([*command, "-o", Path(scratch, "out.gguf")], Path(scratch))
    print("| What | Estimated | Measured | Ratio |\n|---|---|---|---|")
    pairs = {"MB": (forecast["peak_memory"] / 1e6, peak), "Seconds": (forecast["seconds"], seconds)}
    for what, (estimate, found) in pairs.items():
        print(f"| {what} | {estimate:,.0f} | {found:,.0f} | {estimate / found:.2f} |")
