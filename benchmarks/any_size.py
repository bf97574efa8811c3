"""Peak memory of the commands that run a model, against its depth, experts, vocabulary and width.

    python -m benchmarks.any_size depth experts vocabulary ngrams layer --work runs

Each run is a whole process on a synthetic BF16 file, with an empty compilation cache. Memory is the
peak of Linux's RssAnon. That leaves out mapped files, which the system drops when it needs room.
`estimates` runs nothing, and prints what q7x2 expects for some published shapes.
"""

import argparse
import string
import sys
import tempfile
from pathlib import Path

import numpy as np

import q7x2
from benchmarks.conversion import measure
from benchmarks.scaling import tokenizer_keys
from benchmarks.synthetic import CONFIGS, write_hollow_model, write_model
from q7x2.conversion.estimate import calibration_needs
from q7x2.conversion.sample import OWN_EVERY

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
                own = chunks if "self" in words else chunks // OWN_EVERY
                flags = {"own_chunks": own, "chooses_formats": "--size" in words}
                estimate = f"{calibration_needs(spec, chunks, **flags).memory / 1e6:,.0f}"
            cells = label, f"`{command}`", f"{seconds:.0f}", f"{peak:,.0f}", growth, estimate
            print(f"| {' | '.join(cells)} |", flush=True)
        files["MODEL"].unlink()


def estimates(folder: Path) -> None:
    print("\n| Shapes | Memory, GB | Disk, GB | Hours | With `--text-only` |\n" + "|---" * 5 + "|")
    (text := folder / "text.txt").touch()
    for name in PUBLISHED:
        config, path = CONFIGS[name], folder / "model.gguf"
        write_hollow_model(path, config, tokenizer_keys(config["vocab_size"]))
        request = {"size": "3.2bpw", "rebalance": True, "calibrate": text, "dry_run": True}
        mixed, alone = (q7x2.convert(path, text_only=x, **request) for x in (False, True))
        cells = mixed.peak_memory / 1e9, mixed.disk_space / 1e9
        cells += mixed.seconds / 3600, alone.seconds / 3600
        print(f"| {name} | {' | '.join(f'{cell:.1f}' for cell in cells)} |")
        path.unlink()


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
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            estimates(Path(folder))


if __name__ == "__main__":
    main()
