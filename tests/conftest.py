import pytest
import torch

from tests.simulated import apple_silicon

PRESENT = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.mps.is_available()]


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Tests run side by side, and their tensors are too small to gain from threads."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """Modules draw their first weights from the global stream, which must not depend on earlier tests."""
    torch.manual_seed(0)


@pytest.fixture
def without_xla(monkeypatch):
    monkeypatch.setattr("torchmc.execution.xla.installed", lambda: False)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture(params=[*PRESENT, "simulated mps", "simulated mps as default"])
def device(request):
    if request.param in PRESENT:
        yield torch.device(request.param)
    else:
        with apple_silicon("mps" if request.param.endswith("default") else "cpu") as simulated:
            yield simulated
