"""Mutate small valid files and read them. Only a result or a `q7x2.Error` may come back.

    python -m tests.fuzz --minutes 10 --findings findings/

Each finding is saved, to be made into a test.
"""

import argparse
import json
import random
import re
import shutil
import struct
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import q7x2
from q7x2.conversion.batch.jobs import read_jobs
from q7x2.conversion.plan_file import read_plan
from q7x2.reports.dumps import read_dump, read_values
from tests.support.tiny import write_tiny_model

STORED = Path(__file__).parent / "fixtures" / "release-1"
CHAT = [{"role": "user", "content": "the café"}]
ODD_BYTES = [b"\xff" * 8, bytes(8), b"\x80", b"\x09", b"\x08", b"\x01", b"\x06", b'"', b"{{", b"["]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    0.5,
    1e999,
    "",
    "x",
    "\ud800",
    [],
    {},
    [[]],
    [None],
    {"a": 1},
]
SLOWEST = 1.0  # seconds


def use_model(path):
    with q7x2.open_checkpoint(path) as checkpoint:
        for tensor in checkpoint.container.tensors.values():
            tensor.read()
    q7x2.describe(path)._repr_html_()
    q7x2.convert(path, path.with_name("out.gguf"), "Q8_0", dry_run=True, allow_requantize=True)
    tokenizer = q7x2.load_tokenizer(path)
    tokenizer.decode(tokenizer.encode_chat(CHAT))


def targets(root):
    """Each file to mutate, and what reads it."""
    shutil.copytree(STORED, root, dirs_exist_ok=True)
    folder = write_tiny_model(root / "folder", "llama", hidden_size=32, intermediate_size=32)
    tokenizer, tensors = (
        q7x2.load_tokenizer(folder),
        q7x2.open_checkpoint(STORED / "model.gguf").tensors,
    )
    (root / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    entry = struct.pack("<i", 3) + b"blk" + struct.pack("<2i2f", 1, 2, 1, 2)
    (root / "old.dat").write_bytes(struct.pack("<i", 1) + entry + struct.pack("<2i", 1, 1) + b"t")
    return {
        root / "model.gguf": use_model,
        **dict.fromkeys(sorted(folder.iterdir()), lambda path: use_model(path.parent)),
        **dict.fromkeys(
            [root / "imatrix.gguf", root / "old.dat"], lambda p: q7x2.Imatrix.load(p).statistics()
        ),
        root / "adapter.gguf": q7x2.Lora.load,
        root / "plan.json": lambda path: read_plan(path, tensors),
        root / "jobs.toml": read_jobs,
        root / "chats.jsonl": lambda path: q7x2.text_chunks(tokenizer, path, 4),
        next(root.glob("dump/*.json")): lambda path: [
            read_values(*found) for found in read_dump(path.parent).values()
        ],
    }


def with_odd_value(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_odd_value(value[key], rng)
    return value


def mutated(path, original, rng):
    if path.suffix.startswith(".json") and rng.random() < 0.8:
        return json.dumps(with_odd_value(json.loads(original), rng)).encode()
    data = bytearray(original)
    # What follows a name is where the counts and types lie.
    name_ends = [match.end() for match in re.finditer(rb"[a-z_.]{6,}", original)] or [0]
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(
            [rng.randrange(min(len(original), 4096)), rng.choice(name_ends) + rng.randrange(12)]
        )
        run = rng.choice([rng.randbytes(rng.randint(1, 4)), rng.choice(ODD_BYTES)])
        data[at : at + rng.choice([len(run)] * 8 + [0, len(data)])] = run
    return bytes(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, required=True)
    options = parser.parse_args()
    options.findings.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    rng, outcomes, findings = random.Random(options.seed), Counter(), set()

    with tempfile.TemporaryDirectory() as root:
        readers = targets(Path(root))
        originals = {path: path.read_bytes() for path in readers}
        for path, read in readers.items():
            read(path)
        end = time.monotonic() + 60 * options.minutes
        while time.monotonic() < end:
            path, fault = rng.choice(list(readers)), None
            path.write_bytes(data := mutated(path, originals[path], rng))
            start = time.process_time()
            try:
                readers[path](path)
                outcomes["results"] += 1
            except q7x2.Error:
                outcomes["refusals"] += 1
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in Rust is no Exception
                place = traceback.extract_tb(error.__traceback__)[-1]
                fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            if time.process_time() - start > SLOWEST:
                fault = f"slow on {path.name}"
            if fault and fault not in findings:
                findings.add(fault)
                (saved := options.findings / f"{len(findings)}-{path.name}").write_bytes(data)
                print(f"{saved}: {fault}", flush=True)
            path.write_bytes(originals[path])
    print(f"{dict(outcomes)}; {len(findings)} findings")
    raise SystemExit(bool(findings))


if __name__ == "__main__":
    main()
