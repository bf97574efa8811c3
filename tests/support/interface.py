"""The public interface as lines of text: `python -m tests.support.interface` prints them."""

import dataclasses
import inspect

import q7x2
from q7x2.cli import _parser
from q7x2.io.display import Displayed
from q7x2.quants.layout import PackedWeight

PRIVATE_BASES = Displayed, PackedWeight


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"{name}{plain}"


def members(name, kind):
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    if not issubclass(kind, Exception) and not any(field[0] == "_" for field in fields):
        parameters = inspect.signature(kind).parameters
        if not {"container", "codec", "dumps"} & set(parameters):  # users get these from functions
            yield signature(name, kind)
    inherited = [each for base in PRIVATE_BASES if issubclass(kind, base) for each in vars(base)]
    for member in sorted({*vars(kind), *inherited, *fields}):
        if member[0] != "_":
            is_method = inspect.isroutine(value := getattr(kind, member, None))
            yield signature(f"{name}.{member}", value) if is_method else f"{name}.{member}"


def lines():
    yield signature("quants.decode", q7x2.quants.decode)
    for name in sorted(set(q7x2.__all__) - {"quants"}):
        if inspect.isclass(value := getattr(q7x2, name)):
            base = object if value.__base__ in PRIVATE_BASES else value.__base__
            yield f"class {name}({base.__name__})"
            yield from members(name, value)
        else:
            yield signature(name, value)
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"q7x2 {command} {flag}"


if __name__ == "__main__":
    print("\n".join(lines()))
