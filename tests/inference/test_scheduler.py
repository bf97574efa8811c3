"""Continuous batching: whatever runs beside a prompt, its reply is the one that it has alone."""

import numpy as np
import pytest

import q7x2
from q7x2.inference import decode_loop, sizing
from q7x2.inference.completion import Completion, Settings
from q7x2.inference.decode_loop import NO_TOKEN, Emitted
from q7x2.inference.engine import Engine, Policy
from q7x2.inference.scheduler import LOOK_AHEAD, Scheduler
from tests.support.cases import SPARSE
from tests.support.families import folder_of  # noqa: F401
from tests.support.numeric import random_tokens
from tests.support.tiny import reference_logits
from tests.test_accelerators import as_on_a_gpu  # noqa: F401

# ruff: noqa: F811
SYSTEM, DOCUMENT = random_tokens(150, seed=1).tolist(), random_tokens(120, seed=2).tolist()
PROMPTS = [
    start + random_tokens(length, seed=length).tolist()
    for start, length in [
        ([], 3),
        (SYSTEM, 9),
        ([], 140),
        (SYSTEM + DOCUMENT, 5),
        (SYSTEM, 40),
        ([], 120),
        (SYSTEM + DOCUMENT, 7),
    ]
]
GREEDY = {"max_new_tokens": 20, "stop_tokens": ()}


@pytest.fixture(scope="module")
def model(tiny_llama):
    return q7x2.load(tiny_llama)


@pytest.fixture
def steps(monkeypatch):
    """The shape of each step but the bursts', and its count of real tokens."""
    seen, step = [], decode_loop.step

    def recording(model, request, cache, tokens, counts, *rest):
        seen.append((tokens.shape, counts.sum()))
        return step(model, request, cache, tokens, counts, *rest)

    monkeypatch.setattr(decode_loop, "step", recording)
    return seen


def assert_greedy(folder, prompts, replies):
    longest = max(len(prompt + reply) for prompt, reply in zip(prompts, replies, strict=True))
    texts = [(prompt + replies[at] + [0] * longest)[:longest] for at, prompt in enumerate(prompts)]
    best = reference_logits(folder, texts).argmax(-1).tolist()
    assert replies == [row[len(x) - 1 :][:20] for row, x in zip(best, prompts, strict=True)]


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt_oss", "lfm2", "qwen35", *SPARSE)),
    ],
)
def test_replies_are_transformers_and_shared_prefixes_are_prefilled_once(name, folder_of, steps):
    """gpt-oss is routed and windowed, the next two are recurrent, and the rest have indexers."""
    replies = q7x2.generate(q7x2.load(folder_of(name)), PROMPTS, **GREEDY, slots=4)
    assert_greedy(folder_of(name), PROMPTS, replies)
    once = sum(map(len, PROMPTS)) - 3 * len(SYSTEM) - len(DOCUMENT)
    assert sum(count for _, count in steps) == once


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_accelerator_refills_its_slots_between_bursts(model, tiny_llama):
    full = q7x2.generate(model, PROMPTS, **GREEDY, slots=4)
    assert_greedy(tiny_llama, PROMPTS, full)
    stops = [full[0][3], full[3][17]]
    expected = [x[: min([20, *(x.index(stop) for stop in stops if stop in x)])] for x in full]
    assert q7x2.generate(model, PROMPTS, 20, stop_tokens=stops, slots=4) == expected


@pytest.mark.slow
def test_when_memory_is_full_a_sequence_waits_and_its_samples_stay_the_same(
    model, steps, monkeypatch
):
    prompts = [random_tokens(length, seed=length).tolist() for length in (125, 124, 123, 122, 700)]
    settings = GREEDY | {"temperature": 1.0, "repetition_penalty": 1.3, "slots": 4}
    expected = q7x2.generate(model, prompts, **settings)
    steps.clear()
    monkeypatch.setattr(sizing, "_spare_bytes", lambda model: 0)  # which leaves four pages
    assert q7x2.generate(model, prompts, **settings) == expected
    assert sum(count for _, count in steps) > sum(map(len, prompts))


def test_slots_follow_the_memory_and_not_the_number_of_prompts(model, monkeypatch):
    settings = Settings().checked(model)
    prompt = Completion.of(model, SYSTEM, settings)
    rooms = [sizing.sizes_for(model, settings, [prompt] * count).room for count in (100, 10_000)]
    assert rooms[0] == rooms[1]
    unlimited = Completion.of(model, SYSTEM, settings._replace(max_new_tokens=None))
    assert sizing.sizes_for(model, settings, [unlimited]).room.pages == 4  # not the context's 8
    sequence = q7x2.init_cache(model, max_tokens=512).nbytes
    monkeypatch.setattr(sizing, "_spare_bytes", lambda model: 10 * sequence / sizing.CPU.share)
    assert sizing.sizes_for(model, settings, [prompt] * 100).policy.slots in (9, 10)
    with pytest.raises(q7x2.ArgumentError, match="each prompt keeps its own row"):
        q7x2.generate(model, PROMPTS, logits_processor=abs, slots=2)


def test_a_processor_finds_the_rows_in_the_prompts_order(model):
    wanted = 1000 * np.eye(320, dtype=np.float32)[[11, 12, 13]]
    replies = q7x2.generate(model, PROMPTS[:3], 3, logits_processor=lambda logits: logits + wanted)
    assert replies == [[11] * 3, [12] * 3, [13] * 3]


class Hashing(Engine):
    """A model whose next token is a hash of all that its slot holds, in a pool of few tokens."""

    not_finite = ""

    def __init__(self, policy, room):
        self.policy, self.room, self.held, self.reserved, self.last = policy, room, {}, {}, {}
        self.shapes = set()

    def reserve(self, slot, tokens, is_alone):
        wanted = self.reserved | {slot: max(tokens, self.reserved.get(slot, 0))}
        if fits := is_alone or sum(wanted.values()) <= self.room or wanted == self.reserved:
            self.reserved = wanted
        return fits

    def release(self, slot):
        self.held.pop(slot, None), self.reserved.pop(slot, None)

    def fork(self, source, slot):
        self.held[slot] = list(self.held[source.slot])
        return True

    def step(self, batch, size, ends):
        self.shapes.add((len(batch), size))
        counts = np.zeros(len(batch), int)
        for row, each in enumerate(batch):
            if each:
                tokens = each.ids[each.cached : ends[row]][:size] or [self.last[each.slot]]
                self._append(each, tokens)
                counts[row] = len(tokens)
        return counts, {each: next_token(self.held[each.slot]) for each in filter(None, batch)}

    def sample(self, batch, result, is_due):
        due = [each if flag else None for each, flag in zip(batch, is_due, strict=True)]
        self.last |= {each.slot: result[each] for each in filter(None, due)}
        return Emitted(np.array([result.get(each, NO_TOKEN) for each in due]))

    def burst(self, batch, steps):
        self.shapes.add((len(batch), 1))
        tokens = np.full((max(steps), len(batch)), NO_TOKEN)
        for row, each in enumerate(batch):
            for step in range(steps[row]):
                if self.last[each.slot] not in each.stop_tokens:
                    self._append(each, [self.last[each.slot]])
                    tokens[step, row] = self.last[each.slot] = next_token(self.held[each.slot])
        return Emitted(tokens)

    def _append(self, completion, tokens):
        self.held.setdefault(completion.slot, []).extend(tokens)
        assert len(self.held[completion.slot]) <= self.reserved[completion.slot]


def next_token(ids):
    return hash(tuple(ids)) % 30


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_prompts_gives_each_its_own_reply_in_few_shapes(seed):
    random = np.random.default_rng(seed)
    starts = [random.integers(30, size=size) for size in (0, 0, 20, 60, 60, 150)]
    slots, burst = int(random.integers(1, 20)), int(random.choice([1, 16]))
    policy = Policy(
        slots, [1, slots], [(1, 64), (8, 32)], sizing.CPU.cost, burst, burst > 1, prefixes=3
    )
    engine, made = Hashing(policy, random.choice([100, 600, 10**6])), []

    def completions():
        for _ in range(LOOK_AHEAD + 50 if seed < 3 else 40):
            parts = [starts[at] for at in random.integers(len(starts), size=2)]
            prompt = np.concatenate([*parts, random.integers(30, size=random.integers(1, 40))])
            made.append(Completion(prompt, int(random.integers(40)), Settings().sampler))
            made[-1].stop_tokens = {0}
            yield made[-1]

    for _ in Scheduler(engine, completions()).run():
        assert sum(not each.finish_reason for each in made) <= LOOK_AHEAD + 2 * slots
    for each in made:
        ids = each.prompt.tolist()
        while len(ids) < len(each.prompt) + each.budget and (token := next_token(ids)):
            ids.append(token)
        assert [choice.token for choice in each.reply] == ids[len(each.prompt) :]
        assert each.finish_reason == ("length" if len(each.reply) == each.budget else "stop")
    assert engine.shapes <= {(1, 1), (slots, 1), *policy.chunks}
    assert all(slot >= slots for slot in engine.reserved)
