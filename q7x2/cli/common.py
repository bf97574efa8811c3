"""Arguments and output that several commands share."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, BinaryIO

import q7x2
from q7x2.errors import naming_place
from q7x2.io.terminal import printable

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from q7x2.source import Source


def add_source(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    parser.add_argument(
        "sources" if several else "source",
        nargs="+" if several else None,
        metavar="SOURCE",
        help="a GGUF file, a safetensors folder, or a Hub id (owner/name, owner/name:Q4_K_M)",
    )


def add_model(
    parser: argparse.ArgumentParser, precision: str = "exact", *, several: bool = False
) -> None:
    """The arguments that `load_model` reads. `precision` is the command's default."""
    add_source(parser, several=several)
    parser.add_argument("--quant", metavar="RECIPE", help="quantize on loading, such as Q4_K_M")
    parser.add_argument(
        "--allow-requantize", action="store_true", help="let --quant change quantized tensors"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="the activations' type"
    )
    parser.add_argument(
        "--precision",
        choices=("exact", "fast"),
        default=precision,
        help=f"fast rounds activations and the cache; default {precision}",
    )
    parser.add_argument(
        "--lora", metavar="ADAPTER", help="a GGUF adapter or a PEFT folder to apply"
    )
    add_mesh(
        parser.add_argument,
        "run on several devices: data splits tokens, expert splits experts, and any other axis "
        "splits matrices and heads, as in model=4",
    )


def add_mesh(add: Callable[..., object], help: str) -> None:
    add("--mesh", metavar="AXIS=N[,AXIS=N]", type=mesh_shape, help=help)


def add_text(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add(
        "-f",
        "--file",
        metavar="TEXT",
        dest="texts",
        action="append",
        required=required,
        help="plain text, or JSON Lines of chats; repeat it for several files",
    )
    add("--chunks", metavar="N", type=count, help="use the first N chunks; default all")
    add("--ctx", metavar="N", type=count, default=512, help="tokens a chunk; default 512")
    add("--parse-special", action="store_true", help="read control tokens' names in plain text")


def add_output(parser: argparse.ArgumentParser, what: str, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def open_model(options: argparse.Namespace) -> "Source":
    """The source with its adapter. A model that cannot run is refused before any download."""
    from q7x2.source import open_source

    source = open_source(options.source, options.lora)
    _ = source.model
    return source


def model_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `load` and `open_streamed`."""
    names = "quant", "dtype", "mesh", "precision", "allow_requantize"
    return {name: getattr(options, name) for name in names}


def load_model(source: "Source", options: argparse.Namespace) -> "q7x2.Model":
    model = q7x2.load(source, **model_settings(options), progress=True)
    source.fetched.container.close()  # or the pages that were read would stay mapped
    return model


def appending_output(
    options: argparse.Namespace, source: "Source", read: list[Any], suffix: str, facts: dict
) -> AbstractContextManager[BinaryIO]:
    """The output of a job that can be continued. `read` has its input, and then any other files."""
    from q7x2.io.appending import appending, check_output

    output = check_output(options.output, [*read, *source.files], suffix, options.overwrite)
    model = [file for file in source.fetched.files if file.name != "README.md"]
    names = "quant", "dtype", "precision"
    facts = facts | {name: getattr(options, name) for name in names}
    return appending(output, {"the input": read[:1], "the model": model}, facts, options.overwrite)


def load_tower(source: "str | Source", options: argparse.Namespace) -> "q7x2.Tower":
    from q7x2.source import open_source

    return q7x2.load_tower(
        open_source(source, options.lora),
        dtype=options.dtype,
        precision=options.precision,
        mesh=options.mesh,
    )


def count(text: str) -> int:
    """An argument type: a whole number above zero."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def mesh_shape(text: str) -> dict[str, int]:
    """An argument type: the size of each axis, from `AXIS=N[,AXIS=N]`."""
    shape = {}
    for part in text.split(","):
        name, equals, size = map(str.strip, part.partition("="))
        if not (name.isidentifier() and equals):
            raise argparse.ArgumentTypeError(f"{part!r} is not AXIS=N, such as model=4")
        if name in shape:
            raise argparse.ArgumentTypeError(f"the axis {name!r} is given twice")
        with naming_place(f"the size of the axis {name!r}", argparse.ArgumentTypeError):
            shape[name] = count(size)
    return shape


def make_mesh(shape: dict[str, int]) -> "Mesh":
    """A mesh of the first devices."""
    import jax

    needed, devices = math.prod(shape.values()), jax.devices()
    if needed > len(devices):
        platform = devices[0].platform
        remedy = f" JAX_NUM_CPU_DEVICES={needed} makes virtual ones." * (platform == "cpu")
        raise q7x2.ArgumentError(
            f"--mesh needs {needed} devices, but JAX has {len(devices)} ({platform}).{remedy}"
        )
    types = (jax.sharding.AxisType.Auto,) * len(shape)
    return jax.make_mesh(tuple(shape.values()), tuple(shape), types, devices=devices[:needed])


def show(text: str, end: str = "\n") -> None:
    """Print a result on standard output, with any terminal control codes in it escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "replace").decode(encoding), end=end, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(text: str) -> None:
    """Print a remark or an error on standard error."""
    print(f"q7x2: {printable(text)}", file=sys.stderr)
