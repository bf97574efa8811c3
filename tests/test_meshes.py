"""Either kind of mesh axis, inputs split over `data`, caches split by heads, and `--mesh`."""

import json

import jax
import pytest

from q7x2.cli import main
from q7x2.models.weights.sharding import head_axes
from tests.models.weights.test_sharding import ROOT, run_together
from tests.support.families import write_case
from tests.support.marks import slow_but_for

KINDS = ["Explicit", "Auto"]
SOURCE = ROOT / "tests/fixtures/release-1/model.gguf"  # the smallest model at hand
# One layer without rotations, whose keys are the same to the bit on a mesh, and so round alike.
BARE = {
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "layer_types": ["attention"],
    "position_embedding_type": "nope",
}


@pytest.mark.parametrize("check", slow_but_for(["running"], ["running", "editing"]))
def test_results_are_one_devices(check):
    (output,) = run_together([["-m", "tests.support.under_mesh", SOURCE, check, *KINDS]], 4)
    assert output.split() == KINDS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "case", "changes"),
    [("one_sequence", "gpt_oss", {}), ("packed_rows", "granite4_dense", BARE)],
)
def test_the_cache_stays_split_by_heads(check, case, changes, tmp_path):
    source = write_case(tmp_path, case, num_attention_heads=8, num_key_value_heads=4, **changes)
    run_together([["-m", "tests.support.split_cache", check, source]], 4)


@pytest.mark.parametrize(
    ("kv_heads", "axes"), [(8, ("expert", "model")), (4, ("model",)), (6, ("expert",)), (1, ())]
)
def test_heads_are_split_over_the_axes_that_divide_them(kv_heads, axes):
    mesh = jax.sharding.AbstractMesh((2, 2, 4), ("data", "expert", "model"))
    assert head_axes(mesh, kv_heads) == axes


@pytest.mark.slow
def test_a_command_streams_layers_onto_some_of_the_devices(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("The cat sat on the mat. " * 4)
    command = ["eval", str(SOURCE), "-f", str(text), "--ctx", "16", "--json"]
    (output,) = run_together([["-m", "q7x2", *command, "--mesh", "model=3"]], 4)  # rows are padded
    assert main(command) == 0
    assert json.loads(output) == pytest.approx(json.loads(capsys.readouterr().out), rel=1e-4)


@pytest.mark.parametrize(
    ("mesh", "cause"),
    [
        ("4", "'4' is not AXIS=N"),
        ("model=2,", "'' is not AXIS=N"),
        ("model=1,model=1", "'model' is given twice"),
        ("data=1,model=0", "'model': '0' is not a whole number above zero"),
    ],
)
def test_a_malformed_mesh_is_wrong_usage(mesh, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chat", "absent.gguf", "--mesh", mesh])
    assert cause in capsys.readouterr().err


def test_too_large_a_mesh_fails_before_the_source_is_opened(capsys):
    assert main(["chat", "absent.gguf", "--mesh", "data=2,model=500"]) == 1
    assert f"needs 1000 devices, but JAX has {jax.device_count()}" in capsys.readouterr().err
