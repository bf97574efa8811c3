from dataclasses import replace

import pytest

from q7x2.calibration.sensitivity import measure_fisher, predicted_divergence
from q7x2.inference.batches import in_batches
from q7x2.inference.evaluation import mean_divergence
from q7x2.inference.load import open_streamed
from tests.support.numeric import random_tokens


@pytest.mark.slow
def test_predicted_divergence_is_near_the_measured_one(tiny_routed):
    batches = in_batches(random_tokens(8, 128))
    model = open_streamed(tiny_routed)
    fishers = dict(measure_fisher(model, batches, 0))
    for part in ("token_embd", "blk.1.ffn_down_exps", "blk.1.ffn_up_exps"):
        name = f"{part}.weight"
        tensor = model.tensors[name]
        changed = replace(model, tensors=model.tensors | {name: tensor.encoded("Q5_0", name)})
        measured = mean_divergence(changed, model, batches)
        predicted = predicted_divergence(name, tensor, fishers[name], ["Q5_0"], 0)["Q5_0"]
        assert measured / 3 < predicted < 3 * measured
