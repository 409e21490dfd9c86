import gc
import os
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a long sweep, run only with --slow")
    # The developer's own tuning results must not decide which kernels are tested.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["WGTORCH_CACHE"] = cache.name


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_collection_finish(session):
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_software_adapter_warning():
    """It comes once, in whichever test opens a device first, so no test may see it.

    A filter would not do: a test's own filters, and `pytest.warns`, come before it.
    """
    from wgtorch.errors import SoftwareAdapterWarning
    from wgtorch.runtime.gpu import device

    def warn(message, category=None, stacklevel=1):
        if category is not SoftwareAdapterWarning:
            warnings.warn(message, category, stacklevel + 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "warnings", SimpleNamespace(warn=warn))
        yield


@pytest.fixture(scope="session")
def device():
    """The default adapter, held to WebGPU's default limits."""
    from wgtorch.runtime.gpu.device import open_device

    return open_device(strict=True)


@pytest.fixture
def no_collector():
    """Memory held by a reference cycle stays held, as it does for long in a large process."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def shared():
    """A folder of other people's programs and .pte files, kept beside the checkout."""
    folder = Path(os.environ.get("WGTORCH_SAMPLES", SHARED))
    if not folder.is_dir():
        pytest.skip(f"no third-party samples in {folder}")
    return folder
