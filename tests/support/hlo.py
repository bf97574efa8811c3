"""Reading the text of a compiled program."""

import re
from typing import NamedTuple

# What runs no kernel. Everything else counts as a launch, so that nothing new is missed.
FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "async-done", "copy-done", "fusion-done"),
}


class Instruction(NamedTuple):
    result: str
    operation: str
    text: str

    def callees(self):
        named = r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|%?[\w.\-]+)"
        return re.findall(r"[\w.\-]+", " ".join(re.findall(named, self.text)))


def executed(text):
    """Each instruction outside fusions, with how often it runs. An unknown loop counts once."""
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.\-]+) \(.*\{$", line):
            body = computations["ENTRY" if header[1] else header[2]] = []
        elif found := re.match(r"\s+(?:ROOT )?\S+ = (.*?[\]})]) ([a-z\-]+)\(", line):
            body.append(Instruction(found[1], found[2], line))

    def walk(name, times):
        for instruction in computations[name]:
            if instruction.operation in ("while", "conditional", "call", "async-start"):
                known = re.search(r'known_trip_count":\{"n":"(\d+)"', instruction.text)
                if known:  # the runtime counts the turns itself, and skips the condition
                    name = re.search(r"body=%?([\w.\-]+)", instruction.text)[1]
                    yield from walk(name, times * int(known[1]))
                    continue
                for callee in instruction.callees():
                    yield from walk(callee, times)
            if instruction.operation not in ("call", "async-start"):
                yield instruction, times

    return list(walk("ENTRY", 1))


def count_work(text):
    """The kernel launches, and the decisions: conditionals, and loops of unknown length."""
    launches = decisions = 0
    for instruction, times in executed(text):
        if instruction.operation in ("while", "conditional"):
            decisions += times
        elif instruction.operation not in FREE:
            launches += times
    return launches, decisions


def float_buffers(text, dtype):
    """The shapes of the arrays of a type, such as `f32`, that the program stores."""
    for instruction, _ in executed(text):
        if instruction.operation not in FREE:
            for sizes in re.findall(rf"{dtype}\[([\d,]+)\]", instruction.result):
                yield [int(size) for size in sizes.split(",")]
