import gc
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPT_IN = {
    "granite": "tests that download Granite",
    "large": "tests of published encoders and vision models",
    "slow": "the tests that take longest",
}


def pytest_addoption(parser):
    for marker, what in OPT_IN.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run {what}")


def pytest_configure(config):
    # Compiling is most of the tests' time, and workers and reruns can share it.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".pytest_cache/xla"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Tiny models compile for longer than they run, so most tests skip LLVM's optimizations."""
    import jax

    optimized = item.get_closest_marker("optimized") or item.get_closest_marker("granite")
    plain = not (optimized or "smol" in item.fixturenames)
    jax.config.update("jax_disable_most_optimizations", plain)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(plain)


def pytest_runtest_logreport(report):
    """A compiled program takes many memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if report.duration > 0.5 and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct."""
    from q7x2.io.sources import locate

    return locate(SMOL)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.tiny import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def tiny_routed(tmp_path_factory):
    from tests.support.tiny import write_tiny_model

    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    return write_tiny_model(tmp_path_factory.mktemp("routed"), "granitemoe", **settings)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub.remote` as `owner/name`, with an empty cache."""
    from tests.support.hub import serving

    with serving(tmp_path, monkeypatch) as fake:
        yield fake


def pytest_collection_modifyitems(config, items):
    off = [marker for marker in OPT_IN if not config.getoption(f"--{marker}")]
    if Version(version("jax")) < Version("0.12") and not shutil.which("nvidia-smi"):
        off.append("newest")
    opt_in = [item for item in items if any(map(item.get_closest_marker, off))]
    config.hook.pytest_deselected(items=opt_in)
    items[:] = [item for item in items if item not in opt_in]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every oracle, so a skip there hides a broken installation."""
    report = yield
    if report.skipped and os.environ.get("Q7X2_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped although Q7X2_NO_SKIPS is set: {report.longrepr}"
    return report
