import jax
import numpy as np
import pytest

import q7x2
from q7x2.calibration.rounding import round_model
from q7x2.calibration.scales import Gains
from q7x2.calibration.sinks import first_tokens
from q7x2.calibration.survey import Tokens, take_survey
from q7x2.conversion.sample import default_chunks
from q7x2.inference.batches import in_batches
from q7x2.inference.load import open_streamed
from q7x2.inference.runner import Runner
from q7x2.io.resume import SavedSteps
from tests.support.families import write_case
from tests.support.numeric import random_tokens, relative_error


def first_layers_input(model, texts, projection):
    part = next(Runner(model, in_batches([texts])).advancing(model.layer(0)))
    (rows,) = part.batches
    return next(x[: rows.tokens] for names, x in rows.inputs.items() if projection in names)


@pytest.mark.slow
def test_first_tokens_reach_a_layer_as_texts_of_their_own(tiny_routed):
    chunks = random_tokens(2, 188)
    starts = first_tokens(chunks)
    assert starts.shape == (8, 1)
    assert set(starts.ravel()) <= set(chunks.ravel())
    model = open_streamed(tiny_routed)
    found = first_layers_input(model, starts, "ffn_gate_inp")
    name = "blk.0.ffn_gate_inp.input"
    _, taps = q7x2.tap(q7x2.forward, name)(q7x2.load(tiny_routed), starts)
    assert relative_error(found, taps[name][:, 0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "matrix"), [("granite4_dense", "ssm_in"), ("lfm2", "shortconv.in_proj")]
)
def test_a_recurrent_mixers_matrix_is_rounded_to_suit_its_inputs(family, matrix, tmp_path):
    name, chunks = f"blk.0.{matrix}.weight", random_tokens(8, 64) % 40
    saved = SavedSteps(tmp_path / "model.gguf", "inputs")
    model = open_streamed(write_case(tmp_path / "model", family))
    with saved:
        floats = model.tensors
        plain = floats | {name: floats[name].encoded("Q4_0", name)}
        survey = take_survey(model, Tokens(in_batches(chunks[:7])), saved)
        rounded = round_model(model, plain, survey, Gains())
        errors = [each[name].floats() - floats[name].floats() for each in (rounded, plain)]
        inputs = first_layers_input(model, chunks[7:], matrix)
    ours, usual = (np.linalg.norm(inputs @ error.T) for error in errors)
    assert ours < 0.9 * usual


def test_wider_models_and_sparser_experts_get_more_text(monkeypatch):
    def chunks(width, **feed_forward):
        layer = q7x2.LayerSpec(width, q7x2.Attention(2, 2, 64), **feed_forward)
        return default_chunks(q7x2.ModelSpec("llama", 320, 512, (layer,)))

    assert chunks(128, dense=q7x2.Dense(256)) == 32
    assert chunks(576, dense=q7x2.Dense(1536)) == 36
    assert chunks(1024, routed=q7x2.Routed(32, 8, 512)) == 48
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert chunks(1024, routed=q7x2.Routed(32, 8, 512)) == 512
