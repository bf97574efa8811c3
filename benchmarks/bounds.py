"""Count the machine code of `q7x2.linear` as compiled for an H100. No device is needed.

    python -m benchmarks.bounds --format Q4_K --shape 14336 4096 --rows 1 8 32

It needs the extras `cuda` and `bounds`. Every launch is counted, and each loop as often as it runs.
Code under a condition counts as if it always ran, and waiting at a barrier as one attempt.
"""

import argparse
import json
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.absent import H100, absent_device, abstract_weight, placed

# isort: split
import jax
import jax.numpy as jnp
import nvidia

import q7x2
from q7x2.quants.kernels import gpu

TOOLS = next(path for root in nvidia.__path__ for path in Path(root).glob("cu*/bin"))
INSTRUCTIONS_A_SECOND = H100["core_count"] * H100["fpus_per_core"] * H100["clock_rate_ghz"] * 1e9
BYTES_A_SECOND = 3.0e12
WARPGROUP, HGMMA_WEIGHTS = 128, 64 * 16  # threads, and the weights in one of their products
KERNEL = "packed_product"

_compiled = {}  # Mosaic compiles a kernel, and so dumps it, only once in a process


def assembled(ptx):
    """The instructions and labels of a kernel, and the bytes of registers that it spills."""

    def run(tool, *arguments):
        return subprocess.run(
            [TOOLS / tool, *arguments], capture_output=True, text=True, check=True
        )

    cubin = ptx.with_suffix(".cubin")
    report = run("ptxas", "-v", "-arch=sm_90a", ptx, "-o", cubin).stderr
    text = run("nvdisasm", "-c", cubin).stdout
    lines = re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?) *;", text, re.MULTILINE)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    return [label or code for label, code in lines if code != "NOP"], spills


def executed(lines, products):
    """Instructions for each thread. The tensor cores' loop runs until it has made `products`."""
    times = [int(not line.startswith(".L")) for line in lines]
    end = max(at for at, line in enumerate(lines) if line == "EXIT")  # then come barriers' retries
    for at, line in enumerate(lines[:end]):
        target = re.search(r"BRA.*\((\.L\w+)\)", line)
        if target and (start := lines.index(target[1])) < at:
            body = " ".join(lines[start:at])
            if "HGMMA" not in body and "TRYWAIT" not in body:
                raise SystemExit("The product has a loop whose length is unknown.")
            count = math.ceil(products / body.count("HGMMA")) if "HGMMA" in body else 1
            times[start : at + 1] = [count * each for each in times[start : at + 1]]
    return sum(times)


def bounds(format, shape, rows):
    weight, x = (
        abstract_weight(format, *shape),
        jax.ShapeDtypeStruct((rows, shape[1]), jnp.bfloat16),
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_TO": folder}
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx|llvm"}
        lowered = jax.jit(q7x2.linear).lower(*placed(absent_device("cuda"), x, weight))
        if "mosaic_gpu" not in lowered.as_text():
            raise SystemExit("XLA's product would run, and its libraries cannot be counted.")
        scratch = lowered.compile(options).memory_analysis().temp_size_in_bytes
        launches = next(Path(folder).glob("*thunk_sequence.txt")).read_text()
        pattern = r"kernel=(\w+).*?blocks: \{(.*?)\}, threads/block: \{(.*?)\}"
        threads = {
            name: math.prod(map(int, f"{grid},{block}".split(",")))
            for name, grid, block in re.findall(pattern, launches)
        }
        tiling = gpu.tiling_for(weight._layout, 1, rows, *shape)
        threads[KERNEL] = WARPGROUP * math.prod(tiling.grid(1, rows, *shape).values())
        products = tiling.steps * gpu.STEP * tiling.rows // HGMMA_WEIGHTS
        files = {
            name.removesuffix("_mosaic_gpu_kernel"): ptx
            for ptx in Path(folder).glob("*.ptx")
            for name in re.findall(r"\.entry (\w+)", ptx.read_text())
        }
        kernels = {name: assembled(files[name]) for name in threads.keys() & files.keys()}
    key = format, tuple(shape), tiling
    kernels[KERNEL] = _compiled.setdefault(key, kernels.get(KERNEL))
    total = sum(count * executed(kernels[name][0], products) for name, count in threads.items())
    return {
        "rows": rows,
        "instructions_per_weight": total / weight.size,
        "scratch_bytes": scratch,
        "spill_bytes": sum(spills for _, spills in kernels.values()),
        "floor_seconds": max(total / INSTRUCTIONS_A_SECOND, weight.nbytes / BYTES_A_SECOND),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--format", required=True)
    parser.add_argument("--shape", nargs=2, type=int, default=(14336, 4096), metavar=("N", "K"))
    parser.add_argument("--rows", nargs="+", type=int, default=(1, 4, 8, 32), metavar="M")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = [bounds(options.format, options.shape, rows) for rows in options.rows]
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print("| Rows | Instructions a weight | Scratch, MB | Spilled bytes | Floor, µs |")
    print("|---" * 5 + "|")
    for rows, instructions, scratch, spills, floor in map(dict.values, results):
        print(
            f"| {rows} | {instructions:.2f} | {scratch / 1e6:.1f} | {spills} | {1e6 * floor:.0f} |"
        )


if __name__ == "__main__":
    main()
