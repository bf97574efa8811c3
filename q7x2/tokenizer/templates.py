"""Chat templates, with transformers' helpers and tags, in a sandbox that limits time and memory.

A template is a program from a model's file. Jinja keeps it away from Python's internals, but lets
it loop for ever or fill memory. Here every loop, call, filter and operator reports to the `Budget`
of the rendering in progress.

Memory is counted in "size", which is about the length of a value's text. A part that a value holds
twice counts twice, because printing, comparing or hashing the value would visit it twice.
"""

import functools
import inspect
import itertools
import json
import re
import string
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError

# The limits for an empty conversation. `Budget` raises the first three for a longer one, since
# the conversation comes from the caller, who is trusted, and only the template is not.
MAX_SECONDS = 0.4
MAX_VALUE_SIZE = 1 << 18
MAX_TOTAL_SIZE = 1 << 24
MAX_DEPTH = 64
MAX_INTEGER_BITS = 64
ITEM_SIZE = 16  # what each item adds to the size of its list or dict

# How far the limits grow with the conversation's size and number of turns. Real templates append
# to a string, or scan the whole conversation, once for each turn, so some of the cost is quadratic.
_VALUE_PER_SIZE = 8
_TOTAL_PER_SIZE, _TOTAL_PER_SIZE_AND_TURN = 64, 4
_SECONDS_PER_SIZE, _SECONDS_PER_PAIR_OF_TURNS = 1e-6, 1e-5

# These string methods can take time in proportion to the product of their two strings' lengths.
# The product is divided by the number here, which is larger for the faster ones, to give a size.
_QUADRATIC = dict.fromkeys(
    ("trim", "strip", "lstrip", "rstrip", "rsplit", "rfind", "rindex", "rpartition"), 256
) | dict.fromkeys(("split", "partition", "count", "find", "index"), 4096)
_SUM_DIVISOR = 1024  # the same for `sum`, which copies its total for each list that it adds

MAX_TEMPLATE_CHARACTERS = 1 << 17
MAX_TEMPLATE_TOKENS = 16_000
_MAX_DATE_FORMAT = 256  # characters; a field such as `%999Y` expands to hundreds

# These serve web pages and binary data, not prompts, and their cost is hard to bound.
_REMOVED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap", "xmlattr")
_REMOVED_METHODS = ("encode", "format_map", "striptags", "to_bytes", "translate", "unescape")
# These never look inside their argument, so measuring it would be wasted.
_FREE_FILTERS = ("count", "d", "default", "first", "last", "length")

# The budget of the rendering in progress. It is unset while a template compiles, on purpose: Jinja
# tries to evaluate constant expressions then, and on an error leaves them for the rendering.
_budget: ContextVar["Budget"] = ContextVar("budget")

Function = Callable[..., Any]


@dataclass(frozen=True)
class ChatTemplates:
    """A model's chat templates by name.

    Each is compiled on first use, so a broken template does not stop the tokenizer from loading.
    """

    sources: Mapping[str, str]
    special_tokens: Mapping[str, str]  # such as {"eos_token": "</s>"}
    control_tokens: Sequence[str] = ()  # added tokens that the folder says its templates write

    def source(self, variables: Mapping[str, Any]) -> str:
        """The template for a rendering with these variables."""
        uses_tools = variables.get("tools") is not None and "tool_use" in self.sources
        source = self.sources.get("tool_use" if uses_tools else "default")
        if not source:
            raise UnsupportedError("The model has no chat template. Give it plain text instead.")
        return source

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        template = _compile(self.source(variables))
        given = {"messages": list(messages), "tools": None, "documents": None, **variables}
        try:
            return _render(template, given, self.special_tokens)
        except Error:
            raise
        except RecursionError:
            raise SourceError("The chat template passes the limit on recursion.") from None
        except SecurityError as error:
            raise SourceError(f"The chat template is unsafe: {str(error)!r:.300}.") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise ArgumentError(
                f"The chat template failed on these messages: {error!r:.300}."
            ) from None


def check_messages(messages: Any) -> None:
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ArgumentError(f"messages must be a list, not {type(messages).__name__}.")
    if not all(isinstance(message, Mapping) for message in messages):
        raise ArgumentError('Each message must be like {"role": "user", "content": "Hi"}.')


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        refuse(f"length, {MAX_TEMPLATE_CHARACTERS} characters")
    try:
        tokens = (token for token in _SANDBOX.lex(source) if token[1] != "whitespace")
        if any(itertools.islice(tokens, MAX_TEMPLATE_TOKENS, None)):
            refuse(f"length, {MAX_TEMPLATE_TOKENS} Jinja tokens")
        tree = _Meters().visit(_SANDBOX.parse(source))
        return _SANDBOX.from_string(tree.set_environment(_SANDBOX))
    except (RecursionError, MemoryError, SyntaxError):  # how Python's own compiler gives up
        message = "The chat template is malformed or passes the limit on nesting."
        raise SourceError(message) from None
    except (jinja2.TemplateError, ValueError) as error:
        raise SourceError(f"The chat template is not valid Jinja: {str(error)!r:.300}.") from None


def _render(template: jinja2.Template, given: dict[str, Any], defaults: Mapping[str, Any]) -> str:
    """Render within limits that grow with the caller's variables, but not with `defaults`."""
    previous = _budget.set(budget := Budget(given))
    try:
        parts, length = [], 0
        for part in template.generate({**defaults, **given}):
            parts.append(part)
            length += len(part)
            budget.allow(length)
        return "".join(parts)
    finally:
        _budget.reset(previous)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise ArgumentError(f"The chat template refuses these messages: {str(message)!r:.500}.")


def _strftime_now(pattern: str) -> str:
    if len(pattern) > _MAX_DATE_FORMAT:
        raise SourceError("The chat template passes the limit on a date format's length.")
    return datetime.now().strftime(pattern)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter as transformers has it. Jinja's own escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def refuse(limit: str) -> NoReturn:
    """Stop the template, naming the limit that it exceeded."""
    raise SourceError(f"The chat template passes the limit on {limit}, so it was stopped.")


class Budget:
    """The limits of one rendering, and how much of them is left."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Templates cannot change their inputs, so those are measured once.
        self._known: dict[int, tuple[int, object]] = {}
        self._max_value = self._deadline = float("inf")
        given = self.size(variables, remember=True)
        turns = len(variables["messages"])
        self._max_value = MAX_VALUE_SIZE + _VALUE_PER_SIZE * given
        self._left = MAX_TOTAL_SIZE + given * (_TOTAL_PER_SIZE + _TOTAL_PER_SIZE_AND_TURN * turns)
        seconds = MAX_SECONDS + given * _SECONDS_PER_SIZE + turns**2 * _SECONDS_PER_PAIR_OF_TURNS
        self._deadline = time.thread_time() + seconds

    def tick(self) -> None:
        """Stop the template if its time is up."""
        if time.thread_time() > self._deadline:
            refuse("rendering time")

    def allow(self, size: float) -> None:
        """Refuse a value of this size if it is too large."""
        if size > self._max_value:
            refuse("the size of its output or of a value")

    def charge(self, value: Any) -> Any:
        """Count a value that the template has made, and return it."""
        self.tick()
        self._left -= self.size(value)
        if self._left < 0:
            refuse("the total size of its values")
        return value

    def size(self, value: Any, depth: int = 0, remember: bool = False) -> int:
        """Measure a value, and stop the template as soon as it proves too large.

        With `remember`, the sizes of the value and its parts are kept. That is for the inputs.
        """
        if isinstance(value, str | bytes):
            self.allow(len(value))
            return len(value)
        if isinstance(value, int):
            if value.bit_length() > MAX_INTEGER_BITS and not remember:
                refuse("the size of an integer")
            return 1
        if id(value) in self._known:
            return self._known[id(value)][0]
        if depth > MAX_DEPTH:
            refuse("the nesting of a value")
        if callable(value) and isinstance(owner := getattr(value, "__self__", None), str):
            return len(owner)  # the text of a bound method can include its string
        if isinstance(value, range) or not isinstance(value, Collection):
            return 1
        self.tick()
        total = ITEM_SIZE * len(value)
        self.allow(total)
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            total += self.size(item, depth + 1, remember)
            self.allow(total)
        if remember:
            self._known[id(value)] = total, value
        return total

    def foresee(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Stop the template before an operator, filter or method whose result could be too large.

        `subject` is the left operand, the filter's input or the method's string. An operation that
        is not named here gives at most a few times the size of its arguments.
        """
        size = self.size(subject)
        sizes = [self.size(argument) for argument in arguments]
        self.allow(sum(sizes) / 2)
        longest = max(sizes, default=0)
        width = max([longest, *(abs(n) for n in arguments if isinstance(n, int))])
        match name:
            case "*" if isinstance(subject, Sized):
                self.allow(size * width)
            case "*" if isinstance(subject, int) and isinstance(arguments[0], Sized):
                self.allow(longest * subject)
            case "**" if isinstance(subject, int) and width > MAX_INTEGER_BITS:
                refuse("the size of an integer")
            case "center" | "ljust" | "rjust" | "zfill" | "round":
                self.allow(width)
            case "batch" | "slice":
                self.allow(width * ITEM_SIZE)
            case "indent" | "expandtabs":
                text = str(subject)
                self.allow((len(text.splitlines()) + text.count("\t")) * width)
            case "tojson":
                self.allow((size // ITEM_SIZE + 1) * width)
            case "join" if isinstance(subject, Sized):
                self.allow(len(subject) * longest)
            case "replace":
                text = str(subject)
                texts = [str(item) for item in arguments[:2]]
                self.allow(text.count(texts[0]) * len(texts[-1]) if texts else 0)
            case "%" | "format" if name == "format" or isinstance(subject, str):
                specs = re.findall(r"%[-+ #.*\d]*|\)[-+#.*\d ]*[*\d]", str(subject))
                self.allow(_formatted_size(specs, longest))
            case "str.format":
                fields = string.Formatter().parse(subject)
                self.allow(_formatted_size([f[2] for f in fields if f[2] is not None], longest))
            case "sum" if isinstance(subject, Sized):
                self.allow(len(subject) * size / _SUM_DIVISOR)
            case _ if name in _QUADRATIC:
                self.allow(size * longest / _QUADRATIC[name])


def _formatted_size(specs: list[str], argument_size: int) -> float:
    """An upper bound on the text of fields with these format specifications."""
    joined = " ".join(specs)
    if re.search(r"\{|\*(?![<>^])", joined):  # the width comes from an argument
        return float("inf")
    return sum(map(float, re.findall(r"\d+", joined))) + len(specs) * argument_size


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment whose calls, filters, tests and operators report to the budget."""

    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        tags = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=tags)
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=_strftime_now, namespace=_OpaqueNamespace
        )
        tests: dict[str, Any] = self.tests
        self.tests = {name: _timed(test) for name, test in tests.items()}
        self.filters = {
            name: _timed(function) if name in _FREE_FILTERS else _metered(name, function)
            for name, function in {**self.filters, "tojson": _tojson}.items()
            if name not in _REMOVED_FILTERS
        }
        self.filters["_tick"] = _timed(lambda value: value)
        self.filters["_charge"] = lambda value: _budget.get().charge(value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().tick()  # filters such as `map` follow a path of any length for every item
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.foresee(operator, left, [right])
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        args = tuple(map(_drained, args))
        # Jinja passes its own scopes as keywords, and wraps `str.format`.
        named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        method = inspect.unwrap(function) if inspect.isfunction(function) else function
        owner = getattr(method, "__self__", None) if inspect.isroutine(method) else None
        name = method.__name__ if isinstance(owner, str | int | bytes) else ""
        if name in _REMOVED_METHODS:
            raise SecurityError(f"the method {name} is not available")
        if name == "join" and args:
            budget.foresee(name, args[0], [owner])
        else:
            name = "str.format" if name == "format" else name  # the filter `format` means "%"
            budget.foresee(name, owner if name else None, [*args, *named])
        return budget.charge(super().call(context, function, *args, **kwargs))


class _OpaqueNamespace(Namespace):
    """Jinja's `namespace()`, which does not print its contents.

    A namespace can grow after it was measured, so printing it could exceed the limits.
    """

    def __repr__(self) -> str:
        return "<Namespace>"


def _timed(function: Function) -> Function:
    """Wrap a cheap function, so that each call checks the time limit."""

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        _budget.get().tick()
        return function(*args, **kwargs)

    return timed


def _metered(name: str, function: Function) -> Function:
    """Wrap a filter, so that its size is estimated before each call and counted after it."""
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja's context may come first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        subject, *rest = map(_drained, args[first:])
        # The cost of `replace` depends on which argument is which, so `old` and `new` go first.
        keys = sorted(kwargs, key=lambda key: (key != "old", key != "new"))
        budget.foresee(name, subject, [*rest, *(kwargs[key] for key in keys)])
        return budget.charge(function(*args[:first], subject, *rest, **kwargs))

    return metered


def _drained(value: Any) -> Any:
    """A lazy sequence as a list, so that it can be measured."""
    if not isinstance(value, Iterator) or isinstance(value, LoopContext):
        return value
    budget, items, size = _budget.get(), [], 0
    for item in value:
        items.append(item)
        size += ITEM_SIZE + budget.size(item)
        budget.allow(size)
    return items


class _Meters(NodeTransformer):
    """Inserts checks of the budget into the syntax for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.Output() | nodes.Concat():
                node.nodes = [_through("_charge", part) for part in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("_tick", nodes.Const(None))))
                node.test = node.test and _through("_tick", node.test)
            case nodes.Compare():
                for operand in node.ops:
                    operand.expr = _through("_tick", operand.expr)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("_charge", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_charge", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    """The syntax for `node | name`."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


_SANDBOX = Sandbox()
