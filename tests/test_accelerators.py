"""What accelerators do differently, run on a CPU. `compile_for_device.py` has their compilers."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental import pallas

import q7x2
from benchmarks import device
from benchmarks.synthetic import random_model, random_tensor
from q7x2.inference import resident, sizing
from q7x2.models.assemble import assemble
from q7x2.models.mixers import attention_xla as attend
from q7x2.quants.products import experts
from tests.support.blocks import expected_values, tame_blocks
from tests.support.cases import CASES, SIZES
from tests.support.generation import recorded_bursts
from tests.support.interpreters import take_branches_of
from tests.support.numeric import random_tokens, relative_error


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Traces are forgotten before and after, as they hold one platform's branches."""
    jax.clear_caches()
    take_branches_of("cuda", monkeypatch)
    for module in (resident, sizing):
        monkeypatch.setattr(module, "is_on_cpu", lambda model: False)
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("platform", "rows"), [("cuda", 56), ("tpu", 72)])
@pytest.mark.parametrize(("format", "columns"), [("Q4_K", 768), ("MXFP4", 2880)])
def test_their_products_agree_with_numpy(format, columns, platform, rows, monkeypatch):
    take_branches_of(platform, monkeypatch)
    # No other test has these shapes, so none shares a trace with this one.
    blocks = tame_blocks(format, 3, rows, columns)
    w, dense = q7x2.QuantizedArray.from_bytes(blocks, format), expected_values(blocks, format)
    np.testing.assert_array_equal(w.to_bytes(), blocks)
    np.testing.assert_array_equal(q7x2.embed(w[1], [55, 2]), dense[1, [55, 2]])
    for tokens in (2, 21):
        x = np.random.default_rng(0).standard_normal((tokens, columns), np.float32)
        chosen = np.arange(2 * tokens).reshape(-1, 2) % 3
        assert relative_error(q7x2.linear(x, w[2]), x @ dense[2].T) < 1e-5
        expected = np.einsum("tk,tenk->ten", x, dense[chosen])
        assert relative_error(q7x2.expert_linear(x, w, chosen), expected) < 1e-5


def mixed_model(name):
    """A tiny model whose layers are not all in one format."""
    model_type, settings = CASES[name]
    config = SIZES | settings | {"model_type": model_type}
    _, spec, tensors = random_model(config, "Q8_0")
    matrix = "blk.1.attn_output.weight"
    return assemble(
        spec, tensors | {matrix: random_tensor("Q4_0", tensors[matrix].shape)}, "float32"
    )


@pytest.mark.parametrize("name", ["llama3", "gpt_oss"])
@pytest.mark.slow
def test_their_programs_agree_with_the_cpus(name, request, monkeypatch):
    model, tokens = mixed_model(name), random_tokens(2, 150)
    expected = q7x2.forward(model, tokens)
    request.getfixturevalue("as_on_a_gpu")
    # Small enough that everything takes several turns.
    monkeypatch.setattr(attend, "ACCELERATOR_QUERIES", 32)
    monkeypatch.setattr(attend, "ACCELERATOR_SCORES", 1 << 13)
    monkeypatch.setattr(experts, "ACCELERATOR_WEIGHTS", 1 << 14)
    cache = q7x2.init_cache(model, 2, 176)
    for part in (slice(0, 75), slice(75, 150)):
        found, cache = q7x2.step(model, tokens[:, part], cache)
        assert relative_error(found, expected[:, part]) < 1e-5


@pytest.mark.slow
def test_their_generation_works_ahead_in_bursts_over_the_tokens_present(
    tiny_llama, request, monkeypatch
):
    model, prompt = q7x2.load(tiny_llama), random_tokens(230)
    (expected,) = q7x2.generate(model, [prompt], 50, 1.0, ())
    request.getfixturevalue("as_on_a_gpu")
    bursts = recorded_bursts(monkeypatch)
    tokens = q7x2.stream(model, prompt, 50, 1.0, ())
    found, queued = zip(*((token, len(bursts)) for token in tokens), strict=True)
    assert list(found) == expected
    assert queued == (1, *[2] * 16, *[3] * 16, *[4] * 17)
    assert [cache._most_tokens for _, _, cache, *_ in bursts] == [256, 512, 512, 512]


@pytest.mark.parametrize(("count", "chosen", "tokens"), [(32, 4, 512), (128, 8, 64), (8, 2, 9)])
def test_their_experts_do_under_four_times_the_arithmetic(count, chosen, tokens, monkeypatch):
    take_branches_of("cuda", monkeypatch)
    w = random_tensor("Q4_0", (count, 264, 1024)).packed()  # a shape that no other test traces
    x, choices = np.ones((tokens, 1024), np.float32), np.zeros((tokens, chosen), np.int32)
    text = jax.jit(q7x2.expert_linear).lower(x, w, choices).as_text()
    ((batches, size),) = re.findall(r"dot_general.*-> tensor<(\d+)x(\d+)x264xf32>", text)
    assert choices.size <= int(batches) * int(size) <= 4 * choices.size


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize("name", ["llama3", "gpt_oss"])
def test_both_programs_lower_for_a_tpu(name, tokens):
    model = replace(mixed_model(name), dtype="bfloat16")
    arguments = model, np.zeros((1, tokens), np.int32), q7x2.init_cache(model, 1, 1024)
    leaves, tree = jax.tree.flatten(arguments)
    program = jax.jit(lambda leaves: jax.tree.leaves(q7x2.step(*tree.unflatten(leaves))))
    # JAX makes no promise that later versions can load a layout constraint.
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")]
    exported = jax.export.export(program, platforms=["tpu"], disabled_checks=unchecked)(leaves)
    assert exported.out_avals[0].shape == (1, tokens, SIZES["vocab_size"])
    text = exported.mlir_module()
    assert 'kernel_name = "packed_product"' in text
    assert 'kernel_name = "flash_attention"' in text or tokens == 1
    assert not re.search(r"[x<]f16>", text)


@pytest.mark.parametrize("format", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "IQ4_XS"])
def test_a_tpus_product_never_converts_a_float16(format, monkeypatch, capsys):
    monkeypatch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, debug=True))
    w, x = random_tensor(format, (300, 1024)).packed(), np.ones((4, 1024), "bfloat16")
    exported = jax.export.export(jax.jit(q7x2.linear), platforms=["tpu"])(x, w)
    kernel = capsys.readouterr().out
    assert "tpu.matmul" in kernel
    assert not re.search(r"[x<]f16>", kernel + exported.mlir_module())


@pytest.mark.slow
def test_the_device_benchmark_runs(capsys, monkeypatch):
    for name in ("COPIES", "REPEATS", "NEW_TOKENS"):
        monkeypatch.setattr(device, name, 2)
    subset = "--formats", "Q4_K", "--families", "gpt_oss", "--recipes", "Q4_K_M"
    assert device.main(["--small", *subset]) == 0
    assert "| gpt_oss | 0e+00 |" in capsys.readouterr().out


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_kernels_lower_whatever_jax_is_set_to(platform):
    w, x = random_tensor("Q4_0", (3, 40, 64)).packed(), np.ones((5, 64), "bfloat16")
    with jax.enable_x64(), jax.default_matmul_precision("high"):
        traced = jax.jit(q7x2.expert_linear).trace(x, w, np.ones((5, 2), np.int32))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "mosaic_gpu" in text or "tpu_custom_call" in text


def test_a_context_that_pallas_refuses_gets_xlas_product():
    w, x = random_tensor("Q4_0", (40, 64)).packed(), np.ones((5, 64), "bfloat16")
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    traced = jax.jit(jax.shard_map(q7x2.linear, mesh=mesh, **specs)).trace(x, w)
    with pytest.warns(UserWarning, match="in place of a kernel.*check_vma"):
        assert "tpu_custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
