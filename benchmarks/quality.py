"""KL divergence of q7x2's files and of llama-quantize's, both scored by llama.cpp.

    python -m benchmarks.quality model-BF16.gguf Q4_K_M Q3_K_M --work runs \
        --imatrix-text wiki.valid.txt --texts wiki.test.txt --ours recipe

Both tools get an imatrix of 32 chunks. Files and scores stay in the work folder, and what is
there already is not made again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from operator import itemgetter
from pathlib import Path

import numpy as np
from scipy.stats import gmean

import q7x2
from benchmarks.peer import Peer
from q7x2.calibration.text import text_chunks
from q7x2.conversion.write import plan_files, write_files

PEER = "llama-quantize"
# q7x2's flags for each contender, from the recipe, the imatrix, its text, and the peer's size.
CONTENDERS = {
    "recipe": "--quant {recipe} --imatrix {imatrix}",
    "feedback": "--quant {recipe} --calibrate self",
    "planned": "--size {size} --imatrix {imatrix}",
    "sized": "--size {size} --calibrate self",
    "feedback-rebalanced": "--quant {recipe} --calibrate self --rebalance",
    "sized-rebalanced": "--size {size} --calibrate self --rebalance",
    "sized-on-text": "--size {size} --calibrate {text} --rebalance",
    "sized-on-text-only": "--size {size} --calibrate {text} --rebalance --text-only",
}


def made(path, *command):
    """Run `command` unless `path` exists. Returns its wall time and peak resident memory."""
    record = path.with_suffix(".run.json")
    if not record.exists():
        path.unlink(missing_ok=True)
        start = time.perf_counter()
        with path.with_suffix(".log").open("w") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command[0]} failed: see {log.name}")
        facts = {"minutes": (time.perf_counter() - start) / 60, "GB": usage.ru_maxrss * 1024 / 1e9}
        record.write_text(json.dumps(facts))
    return json.loads(record.read_text())


class Judge:
    """Mean KL divergence from the float model, by llama-perplexity's protocol."""

    def __init__(self, reference, text, count, work):
        self.name = f"{text.stem}-{count}"
        self.reference, self.store = reference, work / f"{reference.stem}.{self.name}.npy"
        self.chunks = text_chunks(q7x2.load_tokenizer(reference), text, 512, count)

    def divergence(self, path):
        record = path.with_suffix(f".{self.name}.json")
        if not record.exists() or record.stat().st_mtime < path.stat().st_mtime:
            expected = self._expected()
            with Peer(path) as peer:
                sums = [
                    (np.exp(p) * (p - peer.log_probabilities(chunk))).sum(-1)
                    for p, chunk in zip(expected, self.chunks, strict=True)
                ]
            record.write_text(json.dumps(float(np.mean(sums))))
        return json.loads(record.read_text())

    def _expected(self):
        if not self.store.exists():
            with Peer(self.reference) as peer:
                np.save(self.store, np.stack(list(map(peer.log_probabilities, self.chunks))))
        return np.load(self.store, mmap_mode="r")


def untied(source, path):
    """The model with a copy of its embedding as its head."""
    if not path.exists():
        with q7x2.open_checkpoint(source) as file:
            tensors = file.tensors | {"output.weight": file.tensors["token_embd.weight"]}
            write_files(plan_files(path, file.container.typed_metadata, tensors), tensors)
    return path


def plot(curves, title, path):
    """`curves` maps each tool to its files: a recipe, a size and a mean divergence."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for tool, files in curves.items():
        recipes, sizes, scores = zip(*sorted(files, key=itemgetter(1)), strict=True)
        megabytes = np.array(sizes) / 1e6
        axes.semilogy(megabytes, scores, "o-", label=tool)
        if tool == PEER:
            for recipe, *point in zip(recipes, megabytes, scores, strict=True):
                axes.annotate(recipe, point, (5, 4), textcoords="offset points", size=8)
    axes.set(title=title, xlabel="File size, MB", ylabel="KL divergence, geometric mean")
    axes.margins(0.08)
    axes.grid(which="both", alpha=0.2)
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a float GGUF")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--imatrix-text", type=Path, required=True)
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="to score on")
    parser.add_argument("--chunks", type=int, default=16, help="of each text")
    parser.add_argument("--ours", nargs="*", choices=CONTENDERS, default=["sized"])
    parser.add_argument("--own-chunks", type=int, help="to calibrate on, if not the default")
    parser.add_argument("--untie", action="store_true", help="store a tied head apart first")
    parser.add_argument("--plot", type=Path, help="draw size against divergence in this file")
    options = parser.parse_args()
    model, work, ours = options.model, options.work, (sys.executable, "-m", "q7x2")
    work.mkdir(parents=True, exist_ok=True)
    if options.untie:
        model = untied(model, work / f"{model.stem}-untied.gguf")

    imatrix = work / f"{model.stem}.imatrix.gguf"
    made(
        imatrix, *ours, "imatrix", model, "-f", options.imatrix_text, "--chunks", 32, "-o", imatrix
    )
    judges = [Judge(model, text, options.chunks, work) for text in options.texts]
    columns = [
        "File",
        "Bytes",
        *(text.stem for text in options.texts),
        "Mean ratio",
        "Minutes",
        "GB",
    ]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")

    curves = defaultdict(list)

    def report(tool, recipe, path, run, baseline=None):
        scores = np.array([judge.divergence(path) for judge in judges])
        ratios = scores / (scores if baseline is None else baseline)
        cells = [f"{score:.4f} ({ratio:.3f})" for score, ratio in zip(scores, ratios, strict=True)]
        curves[tool].append((recipe, path.stat().st_size, gmean(scores)))
        row = [path.stem, f"{path.stat().st_size:,}", *cells, f"{gmean(ratios):.3f}"]
        print(f"| {' | '.join(row)} | {run['minutes']:.1f} | {run['GB']:.1f} |", flush=True)
        return scores

    for recipe in options.recipes:
        theirs = work / f"{model.stem}.{recipe}.llama.gguf"
        run = made(theirs, PEER, "--imatrix", imatrix, model, theirs, recipe)
        baseline = report(PEER, recipe, theirs, run)
        for name in options.ours:
            path = work / f"{model.stem}.{recipe}.{name}.gguf"
            facts = {"recipe": recipe, "imatrix": imatrix, "size": theirs.stat().st_size}
            facts["text"] = options.imatrix_text
            flags = [word.format(**facts) for word in CONTENDERS[name].split()]
            if options.own_chunks:
                path = path.with_stem(f"{path.stem}-{options.own_chunks}")
                flags += ["--chunks", options.own_chunks]
            run = made(path, *ours, "convert", model, "-o", path, *flags)
            report(f"q7x2, {name}", recipe, path, run, baseline)
    if options.plot:
        plot(curves, model.stem, options.plot)


if __name__ == "__main__":
    main()
