from dataclasses import replace

import numpy as np
import pytest

from q7x2.calibration.rebalancing import Rebalancing
from q7x2.calibration.scales import Gains, with_scales
from q7x2.calibration.sensitivity import predicted_divergence
from q7x2.calibration.survey import Tokens, take_survey
from q7x2.inference.batches import in_batches
from q7x2.inference.evaluation import mean_divergence
from q7x2.inference.load import open_streamed
from q7x2.io.names import NGRAM_TABLE
from q7x2.io.resume import Steps
from tests.support.families import write_case
from tests.support.numeric import random_tokens, relative_error
from tests.support.rebalancing import random_scales

pytestmark = pytest.mark.slow
BATCHES = in_batches(random_tokens(8, 128))


def survey_of(model, folder):
    return take_survey(model, Tokens(BATCHES, len(BATCHES)), Steps(folder, id(model)))


def test_predicted_divergence_is_near_the_measured_one(tiny_routed, tmp_path):
    survey = survey_of(model := open_streamed(tiny_routed), tmp_path)
    for part in ("token_embd", "blk.1.ffn_down_exps", "blk.1.ffn_up_exps"):
        name = f"{part}.weight"
        tensor = model.tensors[name]
        changed = replace(model, tensors=model.tensors | {name: tensor.encoded("Q5_0", name)})
        measured = mean_divergence(changed, model, BATCHES)
        fisher = survey.fisher(name, tensor.shape[-1])
        predicted = predicted_divergence(name, tensor, fisher, ["Q5_0"], 0)["Q5_0"]
        assert measured / 3 < predicted < 3 * measured


def test_gains_turn_a_survey_into_that_of_the_scaled_model(tiny_routed, tmp_path, monkeypatch):
    for name in ("INPUT_RIDGE", "GRADIENT_RIDGE", "LEAST_RIDGE", "LEAST_HIDDEN_RIDGE"):
        monkeypatch.setattr(f"q7x2.calibration.survey.{name}", 0)
    for name in ("INPUT_CAP", "GRADIENT_CAP"):  # as norms and medians change with the scales
        monkeypatch.setattr(f"q7x2.calibration.survey.{name}", np.inf)
    model = open_streamed(tiny_routed)
    links = Rebalancing(model.spec, model.tensors).links
    changes = model.tensors, links, random_scales(model.tensors, links)
    scaled, gains = replace(model, tensors=with_scales(*changes)), Gains.of(*changes)
    before, after = survey_of(model, tmp_path), survey_of(scaled, tmp_path)

    for group in (group for group in before.groups if group[0].startswith("blk.1.")):
        last = len(before.inputs(group).power) - 1
        found = before.inputs(group).whole(last, gains.of_inputs[group[0]][-1])
        assert relative_error(found, after.inputs(group).whole(last)) < 1e-3, group
        for name in group:
            fishers = (x.fisher(name, model.tensors[name].shape[-1]) for x in (before, after))
            for ours, theirs in zip(gains.fisher(name, next(fishers)), next(fishers), strict=True):
                assert np.median(np.abs(np.log(ours / theirs))) < 0.15, name
    rows = gains.of_gradients[name := "blk.1.attn_v.weight"]
    found = before.gradients(name).whole(0, np.resize(rows, 64))
    assert relative_error(found, after.gradients(name).whole(0)) < 1e-3


def test_an_ngram_table_has_a_price_although_it_stays_in_its_file(tmp_path):
    model, batches = open_streamed(write_case(tmp_path / "model", "qwen4_exp")), BATCHES[:1]
    survey = take_survey(model, Tokens(batches, 1), Steps(tmp_path, None), hessians=False)
    fisher = survey.fisher(NGRAM_TABLE, (table := model.tensors[NGRAM_TABLE]).shape[-1])
    costs = predicted_divergence(NGRAM_TABLE, table, fisher, ["Q4_0", "Q8_0"], 0)
    assert costs["Q4_0"] > 50 * costs["Q8_0"] > 0
