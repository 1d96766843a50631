"""Reduced-precision arithmetic is off during a call, and afterwards is just as the user left it."""

import threading

import pytest
import torch
from torch import backends

from tests.checks import sample, standard_normal
from torchmc.model.precision import full_precision
from torchmc.torch_private import restoring_float32_precision

CPU = torch.device("cpu")
SWITCHES = [backends.cuda.matmul, backends.mkldnn.matmul]
SWITCHES += [
    getattr(library, kind) for library in (backends.cudnn, backends.mkldnn) for kind in ("conv", "rnn")
]
SETTINGS = {
    "default": lambda: None,
    "old": lambda: torch.set_float32_matmul_precision("medium"),
    "old cublas": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "new": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "inherited": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def precisions():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.fixture(autouse=True)
def restored():
    with restoring_float32_precision():
        yield


@pytest.mark.parametrize("setting", SETTINGS)
def test_old_and_new_switches_agree_inside_and_are_restored_after(setting):
    SETTINGS[setting]()
    before = precisions()
    with pytest.raises(KeyError), full_precision(CPU):
        assert precisions() == ["ieee"] * 6 and torch.get_float32_matmul_precision() == "highest"
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        with backends.cudnn.flags(enabled=False):
            raise KeyError
    assert precisions() == before


def test_inherited_switches_still_inherit():
    backends.fp32_precision = "tf32"
    with full_precision(CPU):
        pass
    backends.fp32_precision = "ieee"
    assert precisions() == ["ieee"] * 6


def test_a_call_that_ends_leaves_another_threads_call_at_full_precision():
    def other():
        with full_precision(CPU):
            entered.set()
            leave.wait()

    torch.set_float32_matmul_precision("medium")
    before, entered, leave = precisions(), threading.Event(), threading.Event()
    (thread := threading.Thread(target=other)).start()
    entered.wait()
    with full_precision(CPU):
        leave.set()
        thread.join()
        assert precisions() == ["ieee"] * 6
    assert precisions() == before


def test_the_density_sees_full_precision():
    torch.set_float32_matmul_precision("medium")
    seen, matmul = set(), backends.mkldnn.matmul
    sample(lambda x: seen.add(matmul.fp32_precision) or standard_normal(x), torch.zeros(2))
    assert seen == {"ieee"} and matmul.fp32_precision == "bf16"
