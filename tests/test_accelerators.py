"""What accelerators do differently, run on a CPU. `compile_for_device.py` has their compilers."""

import jax
import numpy as np
import pytest

import q7x2
from benchmarks import device
from tests.support.blocks import expected_values, tame_blocks
from tests.support.numeric import relative_error


@pytest.mark.parametrize(("platform", "rows"), [("cuda", 56), ("tpu", 72)])
@pytest.mark.parametrize(("format", "columns"), [("Q4_K", 768), ("MXFP4", 2880)])
def test_their_products_agree_with_numpy(format, columns, platform, rows, monkeypatch):
    def their_branch(*operands, default, **branches):
        return branches.get(platform, default)(*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", their_branch)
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


@pytest.mark.slow
def test_the_device_benchmark_runs(capsys):
    assert device.main(["--small", "--formats", "Q4_K", "--families", "gpt_oss"]) == 0
    assert "| gpt_oss | 0e+00 |" in capsys.readouterr().out
