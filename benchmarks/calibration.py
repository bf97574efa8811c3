"""What calibration costs: beside another version, for a ladder of sizes, and on a mesh.

    python -m benchmarks.calibration versions model-BF16.gguf --text wiki.valid.txt \
        --sizes 3.14bpw --layers 3 --other ../old-checkout
    python -m benchmarks.calibration ladder model-BF16.gguf --text wiki.valid.txt \
        --sizes 4.6bpw 5bpw 5.5bpw 6bpw 7bpw
    python -m benchmarks.calibration mesh model-BF16.gguf --text wiki.valid.txt --sizes 5bpw \
        --score-on wiki.test.txt

Each run is a whole process with `--rebalance` and an empty compilation cache. Memory is the peak of
Linux's RssAnon.
"""

import argparse
import filecmp
import json
import os
import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import q7x2
from benchmarks.conversion import measure
from q7x2.conversion.write import plan_files, write_files
from q7x2.io.names import layer_of

Q7X2 = sys.executable, "-P", "-m", "q7x2"  # -P, so that PYTHONPATH chooses the version


def first_layers(source, count, path):
    with q7x2.open_checkpoint(source) as file:
        tensors = {k: x for k, x in file.tensors.items() if (layer_of(k) or 0) < count}
        keys = dict(file.container.typed_metadata)
        keys[f"{keys['general.architecture']}.block_count"] = count
        write_files(plan_files(path, keys, tensors), tensors)
    return path


def timed(label, command, folder, **environment):
    def children():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = children()
    with patch.dict(os.environ, environment):
        seconds, peak = measure([*Q7X2, *command], folder)
    print(f"| {label} | {children() - start:,.0f} | {seconds:,.0f} | {peak:,.0f} |", flush=True)


def converting(options, output, size):
    flags = ["--chunks", options.chunks] if options.chunks else []
    flags += ["--size", size, "--calibrate", options.text, "--rebalance"]
    return ["convert", options.model, "-o", output, *flags]


def versions(options, folder):
    for label, checkout in {"This": Path(q7x2.__file__).parents[1], "Other": options.other}.items():
        command = converting(options, folder / f"{label}.gguf", options.sizes[0])
        timed(label, command, folder, PYTHONPATH=str(checkout))


def ladder(options, folder):
    """The middle size is also made alone."""
    keys = {"source": str(options.model.resolve()), "name": "model", "rebalance": True}
    keys["calibrate"] = options.text if options.text == "self" else os.path.realpath(options.text)
    keys |= {"chunks": options.chunks} if options.chunks else {}
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    lines.append(f"quants = [{', '.join(f'{{size = {size!r}}}' for size in options.sizes)}]")
    (jobs := folder / "jobs.toml").write_text("\n".join(["[[models]]", *lines]))
    middle = options.sizes[len(options.sizes) // 2]
    timed(f"{middle} alone", converting(options, folder / "alone.gguf", middle), folder)
    timed(f"A batch of {len(options.sizes)}", ["batch", jobs], folder)
    is_same = filecmp.cmp(folder / "alone.gguf", folder / f"model-{middle}.gguf", shallow=False)
    kept = sum(path.stat().st_size for path in folder.rglob("*.step"))
    print(f"The same bytes as alone: {is_same}. Kept: {kept / 1e6:,.0f} MB.")


def mesh(options, folder):
    paths = {count: folder / f"{count}.gguf" for count in (1, 4)}
    for count, path in paths.items():
        command = converting(options, path, options.sizes[0])
        command += ["--mesh", f"data={count}"] * (count > 1)
        timed(f"Devices: {count}", command, folder, JAX_NUM_CPU_DEVICES=str(count))
    chunks = q7x2.text_chunks(q7x2.load_tokenizer(options.model), options.score_on, count=16)
    for count, path in paths.items():
        found = q7x2.evaluate(q7x2.load(path), chunks, q7x2.load(options.model))
        print(f"KL divergence with {count}: {found.kl_divergence:.4f}")


def main():
    studies = {study.__name__: study for study in (versions, ladder, mesh)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("model", type=Path, help="a float GGUF")
    parser.add_argument("--text", default="self", help="to calibrate on")
    parser.add_argument("--sizes", nargs="+", required=True)
    parser.add_argument("--chunks", type=int)
    parser.add_argument("--layers", type=int, help="keep only this many of the model's")
    parser.add_argument("--other", type=Path, help="for `versions`, a checkout of q7x2")
    parser.add_argument("--score-on", type=Path, help="for `mesh`, another text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        if options.layers:
            options.model = first_layers(options.model, options.layers, folder / "cut.gguf")
        print("| Run | CPU seconds | Seconds | Peak MB |\n|---|---|---|---|")
        studies[options.study](options, folder)


if __name__ == "__main__":
    main()
