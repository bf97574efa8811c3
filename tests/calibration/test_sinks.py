"""A model without BOS keeps its weak attention sinks, with only an imatrix."""

import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.calibration.sinks import weak_sinks
from q7x2.cli import main
from q7x2.inference.load import open_streamed
from tests.support.conversion import formats_of, random_imatrix, tensors_of
from tests.support.families import rewritten
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 256}
    return write_tiny_model(tmp_path_factory.mktemp("plain"), "llama", **sizes)


def with_sinks(tensors):
    """A few hidden channels of layer 1 write huge values, more for some tokens than for others."""
    tensors["model.layers.1.mlp.down_proj.weight"][:, :24] *= 300
    return tensors


def sinks_of(folder):
    """The stream after layer 1, for each token as a text of its own."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        states = model(torch.arange(320)[:, None], output_hidden_states=True).hidden_states
    return states[2][:, 0].numpy()


def test_the_weakest_sinks_lose_far_less_and_later_layers_do_not_change(
    plain, tmp_path, monkeypatch
):
    source = rewritten(plain, tmp_path / "source", tensors=with_sinks)
    q7x2.convert(source, floats := tmp_path / "floats.gguf", "F32")
    imatrix, expected = random_imatrix(floats), sinks_of(source)
    weakest = np.argsort(np.linalg.norm(expected, axis=-1))[:20]

    def error_of(name):
        q7x2.convert(floats, tmp_path / f"{name}.gguf", "Q4_0", imatrix, embedding_type="F32")
        assert not main(
            ["dequantize", f"{tmp_path / name}.gguf", "--hf", "-o", f"{tmp_path / name}"]
        )
        return np.linalg.norm((sinks_of(tmp_path / name) - expected)[weakest])

    guarded = error_of("guarded")
    monkeypatch.setattr("q7x2.conversion.calibrate.sink_inputs", lambda *_, **__: {})
    assert guarded < 0.5 * error_of("usual")
    assert formats_of(tmp_path / "guarded.gguf") == formats_of(tmp_path / "usual.gguf")
    ours, usual = (tensors_of(tmp_path / f"{name}.gguf") for name in ("guarded", "usual"))
    assert {name[:5] for name in ours if ours[name] != usual[name]} == {"blk.0", "blk.1"}


def test_a_model_that_makes_no_sinks_is_left_alone(plain):
    assert weak_sinks(open_streamed(plain)).tolist() == [0]
