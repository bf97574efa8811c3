from collections import OrderedDict

import numpy as np
import pytest

import q7x2
from q7x2.calibration import feedback as rounding
from q7x2.calibration.hessians import sum_hessians
from q7x2.inference.parts import Part, Rows
from q7x2.io.tensor import Tensor


@pytest.mark.slow
def test_experts_with_few_tokens_are_shrunk_harder_and_unreached_ones_stay_finite(monkeypatch):
    rng, name, shrinkages = np.random.default_rng(0), "ffn_down_exps", {}
    mixing, weights = rng.standard_normal((64, 64), np.float32), rng.standard_normal((4, 32, 64))

    def parts(*loads):
        yield Part("", sum(loads), iter(()))
        for expert, load in enumerate(loads):
            x = rng.standard_normal((load, 64), np.float32) @ mixing
            rows = [Rows(OrderedDict({(name,): x}), load, np.ones(load, "f4"))] if load else []
            yield Part("", load, iter(rows), expert)

    def noting(targets, expert, hessian, shrinkage, original=rounding._round_sharing):
        shrinkages[expert] = shrinkage
        original(targets, expert, hessian, shrinkage)

    monkeypatch.setattr(rounding, "_round_sharing", noting)
    target = rounding.Target("w", Tensor.held(weights, "w"), "Q4_0")
    rounding.round_parts({name: target}, parts(320, 68, 12, 0), parts(320, 68, 12, 0))
    assert shrinkages[0] < shrinkages[1] < shrinkages[2] < shrinkages[3] == 1
    values = q7x2.quants.decode(target.blocks, "Q4_0")
    assert np.std(values[3] - weights[3]) == pytest.approx(0.08, abs=0.02)


@pytest.mark.slow
def test_an_experts_channels_that_calibration_left_idle_are_not_sacrificed():
    rng, name = np.random.default_rng(0), "ffn_down_exps"
    weights = rng.standard_normal((1, 256, 256), np.float32)
    is_idle = np.arange(256) % 4 == 0

    def parts(load):
        x = rng.standard_normal((load, 256), np.float32) * np.where(is_idle, 0.1, 1).astype("f4")
        yield Part("", load, iter(()))
        yield Part("", load, iter([Rows(OrderedDict({(name,): x}), load, np.ones(load, "f4"))]), 0)

    target = rounding.Target("w", Tensor.held(weights, "w"), "Q3_K")
    rounding.round_parts({name: target}, parts(512), parts(512))
    errors = np.square(q7x2.quants.decode(target.blocks, "Q3_K") - weights)[0].mean(0)
    assert errors[is_idle].mean() < 1.2 * errors[~is_idle].mean()


@pytest.mark.parametrize(("heads", "columns"), [(3, 8), (1, 600)])
def test_each_matrix_gets_the_hessian_of_its_own_weighted_inputs(heads, columns):
    rng = np.random.default_rng(0)
    x, shares = rng.standard_normal((50, heads, columns), "f4"), rng.random(50, "f4")
    rows = Rows(OrderedDict({("w", "unwanted"): x.reshape(50, -1)}), 50, shares)
    found = sum_hessians([rows, rows], {"w": heads})["w",]
    for head in range(heads):
        weighted = x[:, head] * shares[:, None]
        np.testing.assert_allclose(found[head], 2 * weighted.T @ weighted, atol=1e-4)
