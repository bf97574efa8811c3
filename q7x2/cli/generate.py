"""Stream a model's reply to a prompt, or write replies for a file of prompts."""

import argparse
import json
from functools import cache
from typing import Any

import q7x2
from q7x2.cli import common
from q7x2.errors import naming_place
from q7x2.io.display import counted
from q7x2.io.text import read_json

EXAMPLE = """q7x2 generate HuggingFaceTB/SmolLM2-135M-Instruct --quant Q4_0 -p "Name three birds."
  q7x2 generate HuggingFaceTB/SmolLM2-135M-Instruct --input in.jsonl -o out.jsonl --schema s.json
  q7x2 generate HuggingFaceTB/SmolVLM-256M-Instruct -p "What is this?" --image cat.jpg"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, precision="fast")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-p", "--prompt", metavar="TEXT")
    add("--input", metavar="IN.jsonl", help='lines with a "prompt" or "messages"; needs -o')
    common.add_output(parser, "the replies to --input; a stopped run is continued", required=False)
    add = parser.add_argument
    add("--schema", metavar="FILE", help="a JSON Schema that each reply must fit")
    add("--slots", metavar="N", type=common.count, help="lines at once; default by the memory")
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


def run(options: argparse.Namespace) -> int:
    if not options.image and (options.mmproj or options.image_max_tokens):
        options.refuse("--mmproj and --image-max-tokens need --image")
    if options.input is None and (options.output or options.overwrite or options.slots):
        options.refuse("-o, --overwrite and --slots need --input")
    if options.input is not None and (options.image or options.output is None):
        options.refuse("--input needs -o OUT.jsonl, and takes no --image")
    return _one_reply(options) if options.input is None else _in_bulk(options)


def _one_reply(options: argparse.Namespace) -> int:
    from q7x2.inference.completion import Completion, cut_note
    from q7x2.inference.generation import open_ended_engine, streamed
    from q7x2.inference.scheduler import Scheduler

    source = common.open_model(options)
    settings = _settings(source, options)
    model, prompt = (_with_images if options.image else _with_text)(source, options)
    settings = settings.checked(model)
    reply = Completion.of(model, prompt, settings, is_open_ended=True)
    scheduler = Scheduler(open_ended_engine(model, settings, reply), [reply])
    for piece in reply.text(source.tokenizer, streamed(scheduler, reply)):
        common.show(piece, end="")
    common.show("")
    if reply.finish_reason == "length":
        common.note(cut_note(model, settings, len(reply.reply)))
    return 0


def _in_bulk(options: argparse.Namespace) -> int:
    from q7x2.inference.bulk import answers, skip_answered
    from q7x2.inference.lines import count_lines, read_lines
    from q7x2.io.appending import checked_input

    path = checked_input(options.input)
    total, lines, source = count_lines(path), read_lines(path), common.open_model(options)
    settings, framing = _settings(source, options), _framing(source, options)
    facts = settings._asdict() | {"raw": framing.is_raw, "system": framing.system}
    facts = {name: value for name, value in facts.items() if name not in ("tokenizer", "slots")}
    read = [path, *filter(None, [options.schema])]

    @cache
    def loaded() -> "q7x2.Model":
        settings.checked(model := common.load_model(source, options))
        return model

    if options.overwrite:  # so that a wrong flag does not cost the old output
        loaded()
    with common.appending_output(options, source, read, ".jsonl", facts) as output:
        tally = skip_answered(lines, output, options.output)
        if left := total - tally.lines:
            if tally.lines:
                common.note(f"Resuming after {counted(tally.lines, 'line')} of {total}.")
            for text in answers(loaded(), settings, framing, lines, left, options.source):
                output.write(text)
                output.flush()
                tally.add(json.loads(text))
    common.show(f"{options.output} {'has' if left else 'already has'} {counted(total, 'line')}.")
    if tally.cut:
        common.note(f'Replies cut short, with finish_reason "length": {tally.cut} of {total}.')
    if tally.errors:
        common.note(f'error: Lines with an "error" in place of a reply: {tally.errors} of {total}.')
    return int(tally.errors > 0)


def _settings(source: Any, options: argparse.Namespace) -> Any:
    """A schema is compiled here, so that a wrong one fails before the model is loaded."""
    from q7x2.inference.completion import Settings
    from q7x2.models.checks import check_predicts_text

    check_predicts_text(source.spec)
    settings = Settings(**sampling_settings(source, options), tokenizer=source.tokenizer)
    if options.schema is not None:
        from q7x2.inference.grammar import Grammar

        settings = settings._replace(schema=read_json(options.schema))
        with naming_place(options.schema):
            stops = frozenset(source.stop_tokens)
            Grammar(settings.schema, source.tokenizer, stops, source.spec.vocab_size)
    return settings._replace(slots=options.slots)


def _framing(source: Any, options: argparse.Namespace) -> Any:
    from q7x2.inference.bulk import Framing

    return Framing(source.tokenizer, _is_raw(options, source.tokenizer), options.system)


def _with_text(source: Any, options: argparse.Namespace) -> tuple["q7x2.Model", Any]:
    """The model and the prompt."""
    return common.load_model(source, options), _framing(source, options).ids(options.prompt)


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
