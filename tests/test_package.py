import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import q7x2

ROOT = Path(q7x2.__file__).parent
# The folders and top-level modules. Each may import only those before it.
ORDER = [
    "errors",
    "arguments",
    "caches",
    "xla",
    "deferred",
    "meshes",
    "closures",
    "exporting",
    "quants",
    "io",
    "resuming",
    "tokenizer",
    "checkpoints",
    "recipes",
    "models",
    "validity",
    "generation",
    "embedding",
    "streams",
    "data",
    "calibration",
    "vision",
    "rebalancing",
    "evaluation",
    "harness",
    "q7x2",  # the package itself, which the jobs after it import for its version and public names
    "conversion",
    "saving",
    "dequantizing",
    "dumps",
    "inspection",
    "batch",
    "cli",
    "__main__",
]
MAX_MODULES = 12


def place(module):
    return ORDER.index(module.removeprefix("q7x2.").partition(".")[0])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_follow_the_order():
    backward = []
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        own = place(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports(path):
            assert name.partition(".")[0] not in ("torch", "transformers", "llama_cpp")
            if name.startswith("q7x2") and place(name) > own:
                backward.append((path.name, name))
    assert not backward


def test_no_folder_is_crowded():
    """There is a module for each family and each command, so those two folders may grow."""
    counts = Counter(path.parent for path in ROOT.rglob("*.py") if path.name != "__init__.py")
    crowded = {folder.name for folder, count in counts.items() if count > MAX_MODULES}
    assert crowded <= {"families", "cli"}


@pytest.mark.parametrize("name", sorted(set(q7x2.__all__) - {"quants"}))
def test_a_public_name_is_documented_and_shadows_no_module(name):
    assert getattr(q7x2, name).__doc__
    assert name not in {path.stem for path in ROOT.iterdir()}


def test_help_needs_no_jax_and_importing_changes_no_jax_setting():
    program = """
import contextlib, sys, q7x2.cli
with contextlib.suppress(SystemExit):
    q7x2.cli.main(["--help"])
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
[getattr(q7x2, name) for name in q7x2.__all__]
assert before.items() <= jax.config.values.items()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
