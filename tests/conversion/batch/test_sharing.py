"""The jobs of a batch share one calibration, and it is kept for sizes that are added later."""

import re

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.inference.runner import Runner
from tests.support.calibration import PROSE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fall back")]
JOBS = """
output_dir = "out"
calibrate = "prose.txt"
rebalance = true
chunks = 3

[[models]]
source = '{}'
name = "m"
quants = [{}]
"""


def test_later_sizes_reuse_it_until_the_text_changes(tiny_llama, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "prose.txt").write_text(PROSE * 4, encoding="utf-8")
    jobs, kept, layers = tmp_path / "jobs.toml", tmp_path / "out/.q7x2/calibration", []

    def advancing(runner, weights, original=Runner.advancing):
        layers.append(weights.number)
        return original(runner, weights)

    def batch(quants, *flags):
        jobs.write_text(JOBS.format(tiny_llama, quants))
        assert main(["batch", str(jobs), *flags]) == 0
        return capsys.readouterr()

    monkeypatch.setattr(Runner, "advancing", advancing)
    first, second = re.findall(r" 0:\d\d:\d\d ", batch('"Q4_0", "Q5_0"', "--dry-run").out)[:2]
    assert second < first
    assert re.search(rf"Calibrations take [\d.]+ \w+ in {kept}", batch('"Q4_0", "Q5_0"').err)
    batch('"Q4_0", "Q5_0", { size = "7bpw" }')
    assert layers == [0, 1]

    options = {"size": "7bpw", "calibrate": text, "chunks": 3, "rebalance": True}
    q7x2.convert(tiny_llama, alone := tmp_path / "alone.gguf", **options)
    assert alone.read_bytes() == (tmp_path / "out/m-7bpw.gguf").read_bytes()
    opening = np.int32(q7x2.load_tokenizer(tiny_llama).encode(PROSE)[1:20]).tobytes()
    old = set(kept.rglob("*.step"))
    assert not any(opening in step.read_bytes() for step in old)

    text.write_text(PROSE.upper() * 4, encoding="utf-8")
    batch('"Q4_0"')
    assert layers == [0, 1] * 3
    assert not old & set(kept.rglob("*.step"))
