from collections import OrderedDict

import numpy as np
import pytest

import q7x2
from q7x2.calibration.hessians import SHRINKAGE
from q7x2.calibration.survey import _of_experts
from q7x2.inference.parts import Part, Rows
from q7x2.quants.quantizers.feedback import encode_factored, factor, left_of_columns

NAME = "ffn_down_exps"


def hessians_of(*inputs):
    """Of experts that get these inputs."""

    def part(expert, x):
        rows = Rows(OrderedDict({(NAME,): x}), len(x), np.ones(len(x), "f4"))
        return Part("", len(x), iter([rows] if len(x) else []), expert)

    shapes = {NAME: (len(inputs), 1, inputs[0].shape[1])}
    return _of_experts(shapes, map(part, range(len(inputs)), inputs), None, None)[NAME,]


def errors_of(weights, format, hessian):
    blocks = encode_factored(weights, format, factor(hessian, format, SHRINKAGE)).blocks
    return q7x2.quants.decode(blocks, format) - weights


@pytest.mark.slow
def test_experts_with_few_tokens_get_less_feedback_and_unreached_ones_stay_finite():
    rng = np.random.default_rng(0)
    mixing, weights = rng.standard_normal((2, 64, 64), np.float32)
    found = hessians_of(*(rng.standard_normal((n, 4), "f4") @ mixing[:4] for n in (320, 68, 12, 0)))
    left = [left_of_columns(found.whole(expert), SHRINKAGE).mean() for expert in range(4)]
    assert left[0] < left[1] < left[2] < left[3] == 1
    assert np.std(errors_of(weights, "Q4_0", found.whole(3))) == pytest.approx(0.08, abs=0.02)


@pytest.mark.slow
def test_an_experts_channels_that_calibration_left_idle_are_not_sacrificed():
    rng, is_idle = np.random.default_rng(0), np.arange(256) % 4 == 0
    x = rng.standard_normal((512, 256), np.float32) * np.where(is_idle, 0.1, 1).astype("f4")
    weights = rng.standard_normal((256, 256), np.float32)
    errors = np.square(errors_of(weights, "Q3_K", hessians_of(x).whole(0))).mean(0)
    assert errors[is_idle].mean() < 1.2 * errors[~is_idle].mean()


def test_what_feedback_leaves_is_predicted():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4096, 64), "f4") / np.arange(1, 65, dtype="f4") ** 0.8
    x, weights = x @ rng.standard_normal((64, 64), "f4"), rng.standard_normal((264, 64), "f4")
    hessian, power = x.T @ x, np.square(x).sum(0)
    with_it, without = (
        np.square(errors_of(weights, "Q4_0", each) @ x.T).sum()
        for each in (hessian, np.diag(power))
    )
    predicted = left_of_columns(hessian, SHRINKAGE) @ power / power.sum()
    assert with_it / without == pytest.approx(predicted, rel=0.25)
    assert predicted < 0.3
