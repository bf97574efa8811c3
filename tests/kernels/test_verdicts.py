"""A kernel runs on a device only once it has proved right and fast there."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import q7x2
from q7x2.cli import main
from q7x2.models import assemble as loading
from q7x2.quants.kernels import choice, verdicts
from q7x2.quants.products import dense
from q7x2.quants.products.dense import product
from tests.support.blocks import expected_values, tame_blocks
from tests.support.numeric import relative_error


def right(x, planes, which, layout):
    own = {key: plane[which] for key, plane in planes.items()}
    return x.astype(jnp.float32) @ layout.values(layout.by_block(own, x.shape[-1]))


def wrong(x, planes, which, layout):
    """It flushes subnormal scales."""
    scales = planes["groups"]
    return right(x, planes | {"groups": jnp.where(scales & 0x7C00, scales, 0)}, which, layout)


def failing(*_):
    raise ValueError("no such instruction\nand a long trace")


def slow(x, *rest):
    spent = lax.fori_loop(0, 30_000, lambda _, y: jnp.sin(y), x.astype(jnp.float32)[0, 0, :16])
    return right(x, *rest) + jnp.isnan(spent).sum()


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """The CPU poses as a new accelerator, whose kernel is the planted one. Counts its traces."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(verdicts.VARIABLE, raising=False)
    monkeypatch.setattr(verdicts, "_verdicts", {})
    monkeypatch.setattr(verdicts, "REPEATS", 1)
    monkeypatch.setattr(verdicts, "_device", lambda platform: jax.devices()[0])
    monkeypatch.setattr(dense, "TRIAL_SHAPE", (64, 64))
    monkeypatch.setattr(choice, "either", lambda plain, choose, *x: (choose("tpu") or plain)(*x))

    def plant(kernel):
        def multiply(*arguments):
            traces.append(arguments[0].shape)
            return kernel(*arguments)

        module, traces = SimpleNamespace(multiply=multiply, __file__=__file__), []
        monkeypatch.setattr(dense, "kernels", lambda platform: module)
        return traces

    yield plant
    product.clear_cache()


def multiplied():
    """The verdict, after a product of a shape that no trial has."""
    product.clear_cache()
    blocks, x = tame_blocks("Q4_0", 40, 96), jnp.ones((3, 96), jnp.bfloat16)
    w = q7x2.QuantizedArray.from_bytes(blocks, "Q4_0")
    assert (
        relative_error(q7x2.linear(x, w), np.float32(x) @ expected_values(blocks, "Q4_0").T) < 0.01
    )
    return dense.product_verdict("tpu", w, "bfloat16")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (wrong, "the kernel is wrong here"),
        (failing, "the kernel failed with ValueError: no such instruction)"),
        (slow, "the kernel is 0."),
    ],
)
def test_a_bad_kernel_falls_back(plant, kernel, reason):
    traces = plant(kernel)
    assert str(multiplied()).startswith(f"XLA ({reason}")
    assert traces
    assert (1, 3, 96) not in traces


def test_a_good_kernel_runs_and_its_verdict_is_kept(plant, monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "_time", lambda *_: 1.0)
    traces = plant(right)
    assert multiplied().uses_kernel
    assert traces == [(1, 1, 64), (1, 32, 64), (1, 3, 96)]

    verdicts._verdicts.clear()  # as in a new process
    assert multiplied().uses_kernel
    assert traces[3:] == [(1, 3, 96)]

    verdicts._verdicts.clear()
    next(tmp_path.rglob("*.json")).write_text("[tr")
    assert multiplied().uses_kernel
    assert traces[4:] == traces[:3]


def test_a_kernel_that_ended_a_process_is_not_tried_again(plant, monkeypatch):
    def crash(_):
        raise SystemExit

    traces = plant(right)
    monkeypatch.setattr(verdicts, "_time", crash)
    with pytest.raises(SystemExit):
        multiplied()
    assert multiplied() == verdicts.UNFINISHED
    assert len(traces) == 2


def test_hosts_agree_because_no_time_decides(plant, monkeypatch, tmp_path):
    plant(slow)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert multiplied().uses_kernel
    assert not list(tmp_path.rglob("*.json"))


def test_a_variable_forces_either(plant, monkeypatch):
    traces = plant(slow)
    monkeypatch.setenv("Q7X2_KERNELS", "xla")
    assert (str(multiplied()), traces) == ("XLA (Q7X2_KERNELS=xla)", [])
    monkeypatch.setenv("Q7X2_KERNELS", "pallas")
    assert (str(multiplied()), traces) == ("Pallas (Q7X2_KERNELS=pallas)", [(1, 3, 96)])
    monkeypatch.setenv("Q7X2_KERNELS", "yes")
    with pytest.raises(q7x2.ArgumentError, match="must be pallas or xla, not 'yes'"):
        multiplied()


def test_another_gpu_keeps_xla(plant, monkeypatch):
    traces = plant(right)
    monkeypatch.setattr(verdicts, "_device", lambda _: SimpleNamespace(compute_capability="8.0"))
    w = q7x2.quantize(np.ones((8, 32), np.float32), "Q4_0")
    assert (
        str(dense.product_verdict("cuda", w, "bfloat16")) == "XLA (the kernel needs a Hopper GPU)"
    )
    assert not traces


def test_loading_tries_the_kernels_and_bench_says_why(plant, tiny_llama, monkeypatch, capsys):
    traces = plant(failing)
    monkeypatch.setattr(loading, "platform_of", lambda mesh: "tpu")
    q7x2.load(tiny_llama, dtype="bfloat16")
    assert traces == [(1, 1, 64)]
    sizes = "--prompt-tokens 1 --new-tokens 1 --repeats 1 --precision exact --dtype bfloat16"
    main(["bench", str(tiny_llama), *sizes.split()])
    printed = capsys.readouterr().out
    assert "F32: XLA (the kernel failed with ValueError: no such instruction)" in printed
    assert "attention: XLA (the kernel failed with " in printed
