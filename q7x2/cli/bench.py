"""Measure prefill and decode speed on this device."""

import argparse

from q7x2.cli import common

EXAMPLE = "q7x2 bench model-Q4_K_M.gguf --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, precision="fast")
    add = parser.add_argument
    add("--prompt-tokens", metavar="N", type=common.count, default=512, help="default 512")
    add("--new-tokens", metavar="N", type=common.count, default=128, help="default 128")
    add("--repeats", metavar="N", type=common.count, default=3, help="default 3")
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    from q7x2.inference.speed import measure_speed

    model = common.load_model(common.open_model(options), options)
    speed = measure_speed(
        model, options.prompt_tokens, options.new_tokens, options.repeats, progress=True
    )
    if options.json:
        common.show_json(speed._asdict())
        return
    common.show(f"{model}, {speed.weight_bytes / 1e6:,.0f} MB, on {speed.device}")
    common.show(f"precision {speed.precision}: products in {speed.arithmetic}")
    for name, verdict in speed.kernels.items():
        common.show(f"{name}: {verdict}")
    common.show(f"prefill {speed.prompt_tokens:>5} tokens  {speed.prefill:9.1f} tokens/s")
    common.show(f"decode  {speed.new_tokens:>5} tokens  {speed.decode:9.1f} tokens/s")
