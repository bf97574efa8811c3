import numpy as np
import pytest

import q7x2
from q7x2.calibration import correction
from q7x2.inference.batches import in_batches
from q7x2.inference.load import open_streamed
from q7x2.io.tensor import Tensor
from q7x2.models.expected import device_tensors
from q7x2.quants.quantizers.hessian import solved
from tests.support.calibration import write_prose
from tests.support.numeric import random_tokens, relative_error
from tests.support.tiny import write_tiny_model


def test_solved_is_the_least_squares_fit_and_ignores_a_dead_channel():
    random = np.random.default_rng(0)
    x = random.standard_normal((400, 96)) @ random.standard_normal((96, 96)) * 0.1
    x = (x + random.standard_normal(x.shape)) * np.logspace(-2, 2, 96)
    x[:, 7], y = 0, random.standard_normal((400, 5))
    found = solved(*(np.float32(each) for each in (x.T @ x, x.T @ y, 0)))
    np.testing.assert_allclose(x @ found, x @ np.linalg.lstsq(x, y)[0], atol=1e-4)
    assert not found[7].any()


@pytest.mark.parametrize("residual_scale", [1.0, 0.25])
def test_a_drift_that_the_inputs_predict_is_cancelled_by_the_share(tmp_path, residual_scale):
    """With `ffn_up` halved, doubling `ffn_down` would undo it all."""
    folder = write_tiny_model(tmp_path, "granite", residual_multiplier=residual_scale)
    model, up, down = open_streamed(folder), "blk.0.ffn_up.weight", "blk.0.ffn_down.weight"
    halved, found = {up: Tensor.held(model.tensors[up].floats() / 2, up)}, {}

    def keep(name, matrix, hessian):
        return found.setdefault(name, Tensor.held(matrix, name))

    correction.correct(model, halved, [down], in_batches([random_tokens(128, 64)]), {}, keep)
    expected = model.tensors[down].floats() * (1 + correction.SHARE)
    assert relative_error(found[down].floats(), expected) < 0.1  # the ridge holds some of it back


@pytest.mark.parametrize(
    ("format", "changes", "layers"),
    [
        ("Q3_K", {}, [0, 1]),
        ("IQ4_XS", {}, []),
        ("F16", {}, []),
        ("Q3_K", {"post_norms": True}, []),
        ("Q3_K", {"routed": q7x2.Routed(4, 2, 256), "dense": None}, []),
    ],
)
def test_only_the_first_plain_layers_of_a_small_file_are_corrected(format, changes, layers):
    layer = q7x2.LayerSpec(256, q7x2.Attention(2, 2, 128), **{"dense": q7x2.Dense(256)} | changes)
    spec = q7x2.ModelSpec("llama", 320, 512, (layer,) * 8)
    formats = {name: format for name, each in device_tensors(spec).items() if each.is_matrix}
    expected = [f"blk.{number}.ffn_down.weight" for number in layers]
    assert correction.corrected_matrices(spec, formats) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fall back")
def test_a_corrected_file_resumes_to_the_same_bytes(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 128}
    folder, calls = write_tiny_model(tmp_path / "model", "llama", **sizes), []
    text = {"calibrate": write_prose(tmp_path), "text_only": True, "chunks": 4}

    def converted(name):
        return q7x2.convert(folder, tmp_path / name, quant="Q2_K", pure=True, **text).files[0]

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return solved(*arguments)

    monkeypatch.setattr(correction, "DEPTH", 1)
    monkeypatch.setattr(correction, "solved", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        converted("resumed.gguf")
    with pytest.warns(UserWarning, match="Resuming"):
        resumed = converted("resumed.gguf")
    assert len(calls) == 3
    assert resumed.read_bytes() == converted("whole.gguf").read_bytes()
