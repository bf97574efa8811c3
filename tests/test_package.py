import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import q7x2

ROOT = Path(q7x2.__file__).parent
# The top-level modules, and then the packages. Each may import only those before it.
BASE = ["errors", "arguments", "caches", "xla", "deferred", "meshes", "closures", "exporting"]
ORDER = [*BASE, "quants", "io", "tokenizer", "models", "lora", "source", "inference", "calibration"]
ORDER += ["q7x2", "reports", "conversion", "cli", "__main__"]  # q7x2: its version and public names


def place(module):
    return ORDER.index(module.removeprefix("q7x2.").partition(".")[0])


def module_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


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


def test_no_import_forms_a_circle():
    """Those inside functions, for type checkers, and by a module's name in a string count too."""
    paths = {module_of(path): path for path in ROOT.rglob("*.py")}

    def imported(path):
        named = re.findall(r'"(q7x2\.[\w.]+)"', path.read_text(encoding="utf-8"))
        found = {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        return (found | set(named)) & paths.keys() - {"q7x2"}

    graph = {module: imported(path) - {module} for module, path in paths.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_no_warning_is_caught():
    """`catch_warnings` changes the whole process, and is not safe in threads."""
    assert not [path for path in ROOT.rglob("*.py") if b"catch_warnings" in path.read_bytes()]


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
