"""Peak memory of the commands that run a model, against its depth, experts, vocabulary and width.

    python -m benchmarks.any_size depth experts vocabulary ngrams layer --work runs

Each run is a whole process on a synthetic BF16 file, with an empty compilation cache. Memory is the
peak of Linux's RssAnon. That leaves out mapped files, which the system drops when it needs room.
`estimates` runs nothing, and prints what q7x2 expects for some published shapes.
"""

import argparse
import math
import string
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.conversion import measure
from benchmarks.scaling import tokenizer_keys
from benchmarks.synthetic import CONFIGS, random_model, write_model
from q7x2.calibration.feedback import SHRINKAGES
from q7x2.conversion.calibrate import (
    CHUNK_TOKENS,
    SENSITIVITY_CHUNKS,
    default_chunks,
    gradient_chunks,
)
from q7x2.conversion.estimate import calibration_needs
from q7x2.models.expected import expected_in_layer

# These widths are no multiples of 256, so `--size` compiles few formats. That keeps the constant
# part of the memory small, and so any growth large.
SMALL = CONFIGS["170m"] | {
    "vocab_size": 4096,
    "num_hidden_layers": 2,
    "hidden_size": 384,
    "intermediate_size": 1152,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
ROUTED = SMALL | {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "intermediate_size": 384,
    "num_experts_per_tok": 4,
}
ONE_LAYER = CONFIGS["llama-3-8b"] | {"num_hidden_layers": 1, "vocab_size": 4096}
NGRAMS = CONFIGS["qwen3.8-flash-next-4-layers"] | {
    "vocab_size": 4096,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "hc_lowrank": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "ple_layer_ids": [1],
    "heads_per_ngram": 4,  # of two lengths, each with rows of 32 values in BF16
    "eos_token_id": 0,
}

# MODEL, TEXT and OUT stand for files.
COMMANDS = {
    "imatrix": "imatrix MODEL -f TEXT --chunks 4 -o OUT",
    "imatrix -f self": "imatrix MODEL -f self --chunks 16 -o OUT",
    "eval --reference": "eval MODEL --quant Q8_0 --reference MODEL -f TEXT --chunks 4",
    "--size": "convert MODEL --size 5.5bpw --calibrate self --chunks 4 -o OUT",
    "--calibrate": "convert MODEL --quant Q4_K_M --calibrate TEXT --chunks 4 -o OUT",
}
# For each question: the models, and the commands.
STUDIES = {
    "depth": (
        {f"{n} layers": SMALL | {"num_hidden_layers": n} for n in (8, 32)},
        ["imatrix", "imatrix -f self", "eval --reference", "--size"],
    ),
    "experts": (
        {f"{n} experts": ROUTED | {"num_local_experts": n} for n in (16, 128)},
        ["imatrix", "eval --reference", "--size"],
    ),
    "vocabulary": (
        {f"{n:,} tokens": SMALL | {"vocab_size": n} for n in (4096, 262144)},
        ["eval --reference", "--size"],
    ),
    "ngrams": (
        {
            f"{n * 512 / 1e9:.1f} GB of n-grams": NGRAMS | {"ngram_vocab_size_base": n}
            for n in (1000, 8_000_000)
        },
        ["--calibrate"],
    ),
    "layer": ({"One layer of Llama-3-8B": ONE_LAYER}, ["--calibrate"]),
}
PUBLISHED = ("llama-3-8b", "llama-3-70b", "qwen3-235b")
# For `estimates`, as timed on one Zen 5 core: multiply-adds a second in products of 512 rows, the
# search for a Q4_K weight, and a weight's part in a token that SmolLM2 samples among 64.
FLOAT32_RATE, BFLOAT16_RATE, SEARCH_SECONDS, SAMPLING_SECONDS = 80e9, 157e9, 34e-9, 34e-12
DECODING_SHARE = 0.25  # of sampling's time; a guess


def study(name: str, only: list[str] | None, folder: Path) -> None:
    configs, commands = STUDIES[name]
    files = {"MODEL": folder / "model.gguf", "TEXT": folder / "text.txt", "OUT": folder / "out"}
    alphabet = np.frombuffer(f"{string.ascii_letters}        ".encode(), np.uint8)
    files["TEXT"].write_bytes(np.random.default_rng(0).choice(alphabet, 100_000).tobytes())
    first = {}
    for label, config in configs.items():
        spec = write_model(files["MODEL"], config, "BF16", tokenizer_keys(config["vocab_size"]))
        for command in (each for each in commands if only is None or each in only):
            words = [files.get(word, word) for word in COMMANDS[command].split()]
            seconds, peak = measure([sys.executable, "-m", "q7x2", *words], folder)
            files["OUT"].unlink(missing_ok=True)
            before = first.get(command)
            growth = f"{peak - before:+,.0f} MB, {peak / before - 1:+.0%}" if before else ""
            first.setdefault(command, peak)
            estimate = ""
            if words[0] == "convert":
                chunks = int(words[words.index("--chunks") + 1])
                flags = {"own_text": "self" in words, "chooses_formats": "--size" in words}
                estimate = f"{calibration_needs(spec, chunks, **flags).memory / 1e6:,.0f}"
            cells = label, f"`{command}`", f"{seconds:.0f}", f"{peak:,.0f}", growth, estimate
            print(f"| {' | '.join(cells)} |", flush=True)
        files["MODEL"].unlink()


def core_hours(spec, chunks: int) -> tuple[float, float]:
    """For rounding and for sampling: the arithmetic of each, at one core's rates."""
    rounding = sampling = 0.0
    tokens = chunks * CHUNK_TOKENS
    # A layer runs twice on every chunk. A backward pass costs three more runs of its chunks.
    runs = 2 + 3 * (gradient_chunks(chunks) + SENSITIVITY_CHUNKS) / chunks
    for layer in spec.layers:
        inputs = set()
        for name, tensor in expected_in_layer(layer).items():
            if not tensor.is_matrix:
                continue
            weights, columns = math.prod(tensor.shape), tensor.shape[-1]
            count = layer.routed.experts if "_exps" in name else 1
            visits = tokens * (layer.routed.chosen if "_exps" in name else 1)
            rounding += runs * visits * weights / count / BFLOAT16_RATE
            rounding += weights * (SEARCH_SECONDS + columns / FLOAT32_RATE)
            if (source := tensor.shared_input or name) not in inputs:
                inputs.add(source)
                hessians, factors = (
                    visits * columns**2 / 2,
                    (count + len(SHRINKAGES)) * columns**3 / 3,
                )
                rounding += (hessians + factors) / FLOAT32_RATE
            # Each step decodes every expert, however few tokens chose it.
            sampling += weights * max(visits / count, DECODING_SHARE * tokens) * SAMPLING_SECONDS
    return rounding / 3600, sampling / 3600


def estimates() -> None:
    print("\n| Shapes | Memory, GB | Temporary files, GB | Rounding, core-hours | Writing text |")
    print("|---" * 5 + "|")
    for name in PUBLISHED:
        _, spec, _ = random_model(CONFIGS[name], "BF16")
        chunks = default_chunks(spec)
        memory, disk = calibration_needs(spec, chunks, own_text=True, chooses_formats=True)
        hours = " | ".join(f"{each:.1f}" for each in core_hours(spec, chunks))
        print(f"| {name} | {memory / 1e9:.1f} | {disk / 1e9:.0f} | {hours} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("studies", nargs="+", choices=[*STUDIES, "estimates"])
    parser.add_argument("--work", type=Path, help="a folder on a disk, for temporary files")
    parser.add_argument("--only", action="append", choices=COMMANDS, help="a command; repeatable")
    options = parser.parse_args()
    if studies := [name for name in options.studies if name in STUDIES]:
        print(
            "| Model | Command | Seconds | Peak MB | Growth | Estimated MB |\n" + "|---" * 6 + "|"
        )
    for name in studies:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            study(name, options.only, Path(folder))
    if "estimates" in options.studies:
        estimates()


if __name__ == "__main__":
    main()
