"""Looking into the generation loop."""

import jax

from q7x2.inference import decode_loop
from q7x2.inference.completion import Completion, Settings
from q7x2.inference.generation import open_ended_engine, streamed
from q7x2.inference.scheduler import Scheduler

BURST = decode_loop.burst


def open_ended(model, prompt, **settings):
    """The cache and the ids of a reply, as `generate -p` runs it."""
    settings = Settings(**settings).checked(model)
    reply = Completion.of(model, prompt, settings, is_open_ended=True)
    engine = open_ended_engine(model, settings, reply)
    return engine.slots, streamed(Scheduler(engine, [reply]), reply)


def recorded_bursts(monkeypatch):
    """The shapes of the arguments of each burst that is launched from now on."""
    calls = []

    def recording(*arguments):
        calls.append(jax.eval_shape(lambda same: same, arguments))
        return BURST(*arguments)

    monkeypatch.setattr(decode_loop, "burst", recording)
    return calls
