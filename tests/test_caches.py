"""The commands' cache of compiled programs."""

import os
import subprocess
import sys

import pytest

# A command whose only work is to compile one program.
PROGRAM = """
import sys, q7x2.cli, q7x2.cli.bench

def run(options):
    import jax
    jax.jit(lambda x: x + 1)(1.0)
    print(jax.config.jax_compilation_cache_max_size)

q7x2.cli.bench.run = run
sys.exit(q7x2.cli.main(["bench", "model"]))
"""


@pytest.mark.slow
def test_the_cache_is_bounded_and_a_cut_entry_is_written_again(tmp_path):
    environment = {key: x for key, x in os.environ.items() if "COMPILATION_CACHE" not in key}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    (folder := tmp_path / "q7x2/xla").mkdir(parents=True)
    with (old := folder / "jit_old-0-cache").open("wb") as stream:  # from when it had no bound
        stream.truncate(300 << 20)

    def run():
        command = [sys.executable, "-c", PROGRAM]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert (int(done.stdout), "warning" in done.stderr) == (256 << 20, False)

    run()
    (entry,) = folder.glob("*-cache")
    assert entry != old
    os.truncate(entry, cut := entry.stat().st_size // 2)
    run()
    assert entry.stat().st_size > 1.5 * cut
