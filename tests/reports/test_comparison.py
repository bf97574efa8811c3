import json
import sys

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.reports.dumps import Entry, write_dump

NAN, INF = float("nan"), float("inf")
SOUND = {"token_embd.output": [1.0, 1.0], "blk.2.output": [3.0, 4.0], "blk.10.output": [1.0, 0.0]}


def write(folder, taps, tokens=(1,)):
    arrays = {name: np.array(values) for name, values in taps.items()}
    write_dump(
        folder,
        (
            (Entry(name, 0, list(tokens), list(array.shape), "float32", array.dtype.name), array)
            for name, array in arrays.items()
        ),
    )
    return folder


def compare(tmp_path, first, second, **options):
    return q7x2.diff(write(tmp_path / "a", first), write(tmp_path / "b", second), **options)


def test_the_first_in_order_of_computation_beyond_the_tolerance(tmp_path):
    changed = SOUND | {"blk.2.output": [3.0, 4.5], "blk.10.output": [1.0, 2.0]}
    first = compare(tmp_path, SOUND, changed).first
    assert (first.layer, first.error, first.max_error) == (2, 0.1, 0.5)
    assert compare(tmp_path, SOUND, changed, tolerance=0.1).first.layer == 10
    assert compare(tmp_path, SOUND, changed, tolerance=2).first is None


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ([1.0, 2.0], [NAN, 2.0], "0 in the first, 1 in the second"),
        ([NAN, 2.0], [1.0, 2.0], "1 in the first, 0 in the second"),
        ([INF, 2.0], [-INF, 2.0], "non-finite"),
        ([NAN, 2.0], [NAN, 3.0], "5.00e-01"),
        ([0.0, 0.0], [0.0, 1e-9], "1.00e+00"),
        ([3e38, 0.0], [-3e38, 0.0], "2.00e+00"),
        ([1, 2, 3, 4], [1, 2, 3, 90], "2.50e-01"),
        ([1.0, 1.0], [1.0], "(2,) and (1,)"),
    ],
)
def test_reasons(tmp_path, first, second, reason):
    comparison = compare(tmp_path, {"blk.0.output": first}, {"blk.0.output": second})
    assert reason in comparison.first.reason
    assert reason in str(comparison)
    json.dumps(comparison.to_dict(), allow_nan=False)


def test_shared_nans_agree_and_are_mentioned(tmp_path):
    broken = SOUND | {"blk.2.output": [NAN, INF]}
    comparison = compare(tmp_path, broken, broken)
    assert comparison.first is None
    assert "first in blk.2.output" in str(comparison)


def test_other_tokens_and_missing_taps(tmp_path):
    other = write(tmp_path / "other", SOUND, tokens=[2])
    assert "different tokens" in q7x2.diff(write(tmp_path / "a", SOUND), other).first.reason
    comparison = compare(tmp_path, SOUND, {"blk.2.output": [3.0, 4.0], "blk.3.output": [0.0]})
    assert (len(comparison.taps), comparison.first) == (1, None)
    assert comparison.only_in_first[1] == "blk.10.output at position 0"
    assert comparison.only_in_second == ["blk.3.output at position 0"]
    with pytest.raises(q7x2.ArgumentError, match="no tap in common"):
        compare(tmp_path, SOUND, {"blk.3.output": [0.0]})


def rewrite(sidecar, **changes):
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda sidecar: sidecar.unlink(), "part of a dump"),
        (lambda sidecar: sidecar.with_suffix(".bin").unlink(), "does not exist"),
        (lambda sidecar: sidecar.with_suffix(".bin").write_bytes(b"1"), "1 bytes where 8"),
        (lambda sidecar: sidecar.write_text("{}"), "not the sidecar"),
        (lambda sidecar: rewrite(sidecar, shape=[-2]), "not the sidecar"),
        (lambda sidecar: rewrite(sidecar, dtype="object"), "not the sidecar"),
        (lambda sidecar: rewrite(sidecar, version=2), "version 2"),
        (lambda sidecar: [file.unlink() for file in sidecar.parent.iterdir()], "holds no dump"),
    ],
)
def test_damaged_dumps(tmp_path, damage, message):
    damage(write(tmp_path, SOUND) / "q7x2_output_layer02_pos0.json")
    with pytest.raises(q7x2.Error, match=message):
        q7x2.diff(tmp_path, tmp_path)


def test_names_from_sidecars_are_neither_markup_nor_control_codes(tmp_path):
    compare(tmp_path, SOUND, SOUND | {"blk.2.output": [0.0, 0.0]})
    for sidecar in tmp_path.glob("*/q7x2_output_layer02_pos0.json"):
        rewrite(sidecar, tap="../<img src=x>\x1b[2J")
    comparison = q7x2.diff(tmp_path / "a", tmp_path / "b")
    assert r"../<img src=x>\x1b[2J" in str(comparison)
    assert "<img" not in comparison._repr_html_()


def test_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    comparison = compare(tmp_path, SOUND, SOUND | {"blk.10.output": [1.0, 0.5]})
    assert comparison.plot().axes[0].lines[0].get_xydata().tolist() == [[2, 0], [10, 0.5]]
    command = ["diff", *comparison.dumps, "--json", "--plot", str(tmp_path / "error.png")]
    assert main(command) == 1
    assert json.loads(capsys.readouterr().out)["first"]["tap"] == "blk.10.output"
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(q7x2.OutputError, match="already exists"):
        comparison.plot(tmp_path / "error.png")


def test_a_plot_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "q7x2.io.figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(q7x2.UnsupportedError, match=r"q7x2\[plot\]"):
        compare(tmp_path, SOUND, SOUND).plot()
