"""The command line, with one module for each command.

A command's module has `add_arguments`, `run` and `EXAMPLE`, and its docstring is its help. What
needs JAX is imported inside `run`, so that `--help` answers at once and the compilation cache is
set up before JAX starts.
"""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import q7x2
from q7x2.caches import drop_damaged_program, use_compilation_cache
from q7x2.cli.common import make_mesh, note
from q7x2.errors import Error
from q7x2.io.interrupts import INTERRUPTED, exiting_on_interrupt
from q7x2.io.progress import silenced
from q7x2.io.terminal import checked_output

COMMANDS = (
    "generate",
    "chat",
    "embed",
    "rerank",
    "convert",
    "batch",
    "imatrix",
    "eval",
    "dequantize",
    "inspect",
    "dump",
    "diff",
    "bench",
)
# XLA has no class for this error, and JAX raises it as a ValueError or as a RuntimeError.
_XLA_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory|std::bad_alloc")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 1 for a failure, and 2 for wrong usage.

    Without `arguments` this is the whole program, and Ctrl-C ends the process.
    """
    if arguments is not None:
        return _reporting_failures(arguments)
    with exiting_on_interrupt("q7x2: interrupted"):
        return _reporting_failures(sys.argv[1:])


def _reporting_failures(arguments: Sequence[str]) -> int:
    usual, warnings.showwarning = warnings.showwarning, _show_warning
    try:
        with checked_output():
            return _run(arguments)
    except Error as error:
        note(f"error: {error}")
    except KeyboardInterrupt:
        note("interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # a reader such as `head` has all that it wants
        pass
    except Exception as error:
        if not (isinstance(error, MemoryError) or _XLA_OUT_OF_MEMORY.search(str(error))):
            raise
        note("error: Out of memory. Use a smaller model or format, or fewer tokens.")
    finally:
        warnings.showwarning = usual
    return 1


def _run(arguments: Sequence[str]) -> int:
    named = [name for name in arguments[:1] if name in COMMANDS]
    options = _parser(named or COMMANDS).parse_args(arguments)
    use_compilation_cache()
    if options.quiet:  # huggingface_hub reads this when it is imported, which is later
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if shape := getattr(options, "mesh", None):  # here, so that it fails before any download
        options.mesh = make_mesh(shape)
    with silenced(options.quiet):
        return options.run(options) or 0


def _parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    """The parser for these commands. The other commands' modules are not imported."""
    parser = argparse.ArgumentParser(
        prog="q7x2",
        description="Run, inspect and write block-quantized language models with JAX.",
        epilog="Each command's help has an example: q7x2 generate --help",
    )
    parser.add_argument("--version", action="version", version=f"q7x2 {q7x2.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"q7x2.cli.{name}")
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when a later flag shares its start
        )
        module.add_arguments(command)
        if command.get_default("quiet") is None:  # `dump` has a wider one of its own
            command.add_argument("--quiet", action="store_true", help="show no progress")
        command.set_defaults(run=module.run, refuse=command.error)
    return parser


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    if not drop_damaged_program(str(message)):
        note(f"warning: {message}")
