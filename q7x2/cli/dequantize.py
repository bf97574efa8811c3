"""Write a model's tensors as floats, to a safetensors file or a Hugging Face folder."""

import argparse

from q7x2.cli import common

EXAMPLE = "q7x2 dequantize model-Q4_K_M.gguf -o model.safetensors --dtype bfloat16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser)
    common.add_output(parser, "the safetensors file to write, or with --hf the folder")
    parser.add_argument(
        "--hf",
        action="store_true",
        help="write config, tokenizer and weights as transformers loads them",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default float32, which is exact",
    )


def run(options: argparse.Namespace) -> None:
    from q7x2.conversion.dequantize import write_floats, write_folder

    write = write_folder if options.hf else write_floats
    write(options.source, options.output, options.dtype, overwrite=options.overwrite, progress=True)
    common.note(f"Wrote {options.output}")
