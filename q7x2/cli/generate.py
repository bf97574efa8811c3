"""Stream a model's reply to a prompt."""

import argparse
from typing import Any

import q7x2
from q7x2.cli import common

EXAMPLE = """q7x2 generate HuggingFaceTB/SmolLM2-135M-Instruct --quant Q4_0 -p "Name three birds."
  q7x2 generate HuggingFaceTB/SmolVLM-256M-Instruct -p "What is this?" --image cat.jpg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, precision="fast")
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", required=True)
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--raw", action="store_true", help="skip the chat template")
    framing.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling(parser)

    add = parser.add_argument_group("images").add_argument
    add("--image", metavar="FILE", action="append", help="an image to ask about; repeatable")
    add("--mmproj", metavar="FILE", help="the vision tower, which a GGUF model keeps apart")
    add(
        "--image-max-tokens",
        metavar="N",
        type=common.count,
        help="for each image; fewer are faster and show less detail",
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    """The arguments that `sampling_settings` reads."""
    add = parser.add_argument_group("sampling", "The defaults are the model's own.").add_argument
    add("-n", "--max-new-tokens", metavar="N", type=common.count, help="cut a reply there")
    add("--temperature", metavar="T", type=float, help="0 picks the likeliest token")
    add("--top-k", metavar="K", type=int, help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", metavar="P", type=float, help="sample within this probability")
    add("--min-p", metavar="P", type=float, help="drop tokens below P of the likeliest")
    add("--seed", type=int, default=0)
    add("--cache-dtype", metavar="TYPE", help="float32, bfloat16, float16, Q8_0 or Q4_0")
    add(
        "--repetition-penalty",
        metavar="X",
        type=float,
        help="above 1, makes tokens that have occurred less likely",
    )
    add("--stop", metavar="TEXT", action="append", help="end a reply before this text; repeatable")
    add("--no-model-defaults", action="store_true", help="ignore the model's generation settings")


def sampling_settings(source: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `stream`: the flags, and otherwise the model's own settings."""
    from q7x2.io.sampling import with_defaults

    names = "max_new_tokens temperature top_k top_p min_p seed cache_dtype repetition_penalty"
    flags = {name: getattr(options, name) for name in names.split()} | {
        "stop_strings": options.stop
    }
    given = {name: value for name, value in flags.items() if value is not None}
    own = {} if options.no_model_defaults else source.sampling
    return {"max_new_tokens": None} | with_defaults(own, given)


def run(options: argparse.Namespace) -> None:
    from q7x2.inference.generation import single_run

    if not options.image and (options.mmproj or options.image_max_tokens):
        options.refuse("--mmproj and --image-max-tokens need --image")
    source = common.open_model(options)
    settings = sampling_settings(source, options)
    model, prompt = (_with_images if options.image else _with_text)(source, options)
    reply = single_run(model, prompt, tokenizer=source.tokenizer, **settings)
    for piece in reply.text(0, reply.streamed()):
        common.show(piece, end="")
    common.show("")
    if reply.finish_reasons == ["length"]:
        common.note(reply.cut_note)


def _with_text(source: Any, options: argparse.Namespace) -> tuple["q7x2.Model", Any]:
    """The model and the prompt."""
    model, tokenizer = common.load_model(source, options), source.tokenizer
    if _is_raw(options, tokenizer):
        return model, tokenizer.encode(options.prompt)
    turns = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    return model, tokenizer.encode_chat(messages)


def _with_images(source: Any, options: argparse.Namespace) -> tuple["q7x2.Model", Any]:
    """As `_with_text`. The images and the tower are read first, as they fail soonest."""
    from q7x2.inference.prompts import content_parts
    from q7x2.models.vision.images import read_image

    images = [read_image(path) for path in options.image]
    tower = common.load_tower(options.mmproj or source, options)
    model, tokenizer = common.load_model(source, options), source.tokenizer
    messages = [{"role": "user", "content": content_parts(options.prompt, len(images))}]
    if options.system is not None:
        messages.insert(0, {"role": "system", "content": content_parts(options.system)})
    is_raw = _is_raw(options, tokenizer)
    text, most = options.prompt if is_raw else messages, options.image_max_tokens
    prompt = q7x2.image_prompt(model, tower, tokenizer, text, images, max_tokens=most, raw=is_raw)
    return model, prompt


def _is_raw(options: argparse.Namespace, tokenizer: "q7x2.Tokenizer") -> bool:
    if options.raw or tokenizer.chat_template is not None or options.system is not None:
        return options.raw
    common.note("This model has no chat template, so it continues the prompt as it is.")
    return True
