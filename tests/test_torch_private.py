"""What we assume of PyTorch's private API. A failure here after an upgrade says which assumption broke."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributions import Distribution, Normal, constraints
from torch.overrides import TorchFunctionMode

from torchmc import torch_private

ROOT = Path(__file__).parents[1]
aten = torch.ops.aten


class Operators(torch_private.DispatchMode):
    def __enter__(self):
        self.seen = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Callers(TorchFunctionMode):
    def __enter__(self):
        self.seen = []
        return super().__enter__()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        caller = sys._getframe(1)
        validation = torch_private.validation_above(caller) if func is torch_private.IS_ALL_TRUE else None
        self.seen.append((func, caller.f_code, validation))
        return func(*args, **(kwargs or {}))


def test_no_other_module_reaches_into_torch():
    private = re.compile(
        r"\b(torch|aten|Distribution|backends)\b[.\w]*(\.| import )_[a-z]|\._(schema|cdata)\b", re.I
    )
    sources = [*ROOT.glob("torchmc/**/*.py"), *ROOT.glob("flows/**/*.py")]
    reaching = [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))]
    assert reaching == ["torch_private.py"]


def test_a_dispatch_mode_sees_the_backward_pass_and_the_private_operators():
    x = torch.ones(2, 2, 2, requires_grad=True)
    with Operators() as mode:
        (x @ torch.ones(2, 2)).tanh().sum().backward()
    assert {aten.tanh_backward.default, torch_private.UNSAFE_VIEW} <= set(mode.seen)
    filled = torch_private.INDEX_PUT_IMPL(torch.zeros(2), [torch.tensor([1, 1])], torch.ones(2), True)
    assert filled.tolist() == [0, 2]


def test_a_dispatch_mode_does_not_import_dynamo():
    code = """
import sys, torch
from tests.test_torch_private import Operators
with Operators():
    torch.ones(2) + 1
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_only_views_share_a_storage():
    x, name = torch.ones(3), torch_private.storage_id
    assert name(x) == name(x[1:]) == name(x.detach()) != name(x.clone())


def test_mutation_is_told_from_the_schema():
    operators = aten.add_.Tensor, aten.add.out, aten.add.Tensor, aten.view.default
    assert list(map(torch_private.mutates, operators)) == [True, True, False, False]


@pytest.mark.parametrize("setting", [False, True])
def test_the_default_of_validation_can_be_read(setting):
    before = torch_private.distributions_validate()
    try:
        Distribution.set_default_validate_args(setting)
        assert torch_private.distributions_validate() is setting
    finally:
        Distribution.set_default_validate_args(before)


def test_distributions_pass_every_check_through_one_function():
    with Callers() as mode:
        (normal := Normal(0, 1, validate_args=True)).log_prob(torch.zeros(2))
    found = [validation for func, _, validation in mode.seen if func is torch_private.IS_ALL_TRUE]
    real, positive = constraints.real, constraints.positive
    assert [(owner, constraint) for owner, constraint, _ in found] == [
        (normal, c) for c in (real, positive, real)
    ]
    assert [method and method.f_code.co_name for *_, method in found] == [None, None, "log_prob"]


def test_matrix_checks_branch_in_their_own_frames():
    with Callers() as mode:
        constraints.positive_definite.check(torch.eye(2))
        constraints.positive_semidefinite.check(torch.eye(2))
    assert {
        code for func, code, _ in mode.seen if func is torch.Tensor.__bool__
    } >= torch_private.MATRIX_CHECKS


def test_vmaps_fallback_is_silent_only_inside(recwarn, capfd):
    def unruled(x):
        return torch.histc(x, 2)

    def said():
        return capfd.readouterr().err + "".join(str(notice.message) for notice in recwarn)

    torch_private.quiet_vmap(unruled)(torch.eye(2))
    assert not said()
    torch.vmap(unruled)(torch.eye(2))
    assert "performance drop" in said()


def test_pytrees_keep_their_structure():
    tree = {"a": (torch.ones(1), "text"), "b": [2]}
    assert torch_private.tree_leaves(tree)[1:] == ["text", 2]
    assert torch_private.tree_map(type, tree) == {"a": (torch.Tensor, str), "b": [int]}
    assert torch_private.tree_map_only(int, str, tree)["b"] == ["2"]


def test_precision_is_restored_unresolved():
    before = torch.backends.mkldnn.matmul.fp32_precision
    with torch_private.restoring_float32_precision():
        torch.backends.fp32_precision = "bf16"
        with torch_private.restoring_float32_precision():
            torch.backends.mkldnn.conv.fp32_precision = "ieee"
        torch.backends.fp32_precision = "tf32"
        assert torch.backends.mkldnn.conv.fp32_precision == "tf32"
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_inductor_builds_a_function_that_overwrites_its_input_and_uses_our_decompositions():
    def doubled(x):
        return [x.mul_(2).sin()]

    x = torch.ones(3)
    build = torch_private.inductor_compile(
        doubled, [x.clone()], {aten.sin.default: torch.neg}, {"cpp.vec_isa_ok": True}
    )
    assert build(x)[0].tolist() == [-2] * 3 and x.tolist() == [2] * 3


def test_core_decompositions_are_looked_up_by_operator():
    x = torch.linspace(-2, 2, 5)
    torch.testing.assert_close(torch_private.core_decomposition(aten.silu.default)(x), x * x.sigmoid())
    assert torch_private.core_decomposition(aten.add.Tensor) is None
