"""Hold a conversation with a model in the terminal."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import q7x2
from q7x2.cli import common
from q7x2.cli.generate import add_sampling, sampling_settings

EXAMPLE = 'q7x2 chat HuggingFaceTB/SmolLM2-135M-Instruct --quant Q4_0 --system "Be brief."'
HELP = "/undo takes back the last turn, /reset starts anew, and /exit or Ctrl-D ends."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, precision="fast")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_sampling(parser)


def run(options: argparse.Namespace) -> None:
    source = common.open_model(options)
    if source.tokenizer.chat_template is None:  # found out before the weights are read
        raise q7x2.UnsupportedError("The model has no chat template. Use q7x2 generate.")
    settings = sampling_settings(source, options)
    model = common.load_model(source, options)
    chat = q7x2.Chat(
        model, source.tokenizer, system=options.system, model_defaults=False, **settings
    )
    opening, is_typed = len(chat.messages), sys.stdin is not None and sys.stdin.isatty()
    if is_typed:
        common.note(HELP)
    for text in _messages(is_typed):
        match text.strip():
            case "":
                pass
            case "/exit":
                return
            case "/reset":
                del chat.messages[opening:]
            case "/undo":
                del chat.messages[max(opening, len(chat.messages) - 2) :]
            case _:
                _answer(chat, text, is_typed, settings["max_new_tokens"])


def _answer(chat: "q7x2.Chat", text: str, is_typed: bool, limit: int | None) -> None:
    try:
        pieces = chat.stream(text)
    except (q7x2.CapacityError, q7x2.ArgumentError) as error:
        if not is_typed:
            raise
        common.note(f"error: {error} {HELP}")  # someone who is typing keeps the conversation
        return
    for piece in pieces:
        common.show(piece, end="")
    common.show("")
    if chat.finish_reason == "length" and len(chat.reply_tokens) == limit:  # `Chat` tells of others
        common.note(f"The reply was cut at the limit of {limit} new tokens.")


def _messages(is_typed: bool) -> Iterator[str]:
    """The lines of standard input. One that ends with a backslash goes on in the next."""
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and a history)
    lines: list[str] = []
    while sys.stdin is not None:
        try:
            line = input((". " if lines else "> ") if is_typed else "").removesuffix("\r")
        except EOFError:
            break
        except UnicodeDecodeError as error:
            raise q7x2.ArgumentError(f"Standard input is not {error.encoding} text.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []
    yield "\n".join(lines)
