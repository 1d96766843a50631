"""Stand-ins for hardware: Apple's device, CUDA tensors without values, and CUDA graphs."""

import contextlib
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

MPS = torch.device("mps", 0)
# QR runs there, but so slowly that it counts as missing.
_MISSING = "eigh", "linalg_eig", "svd", "matrix_exp", "ndtri", "log_ndtr", "linalg_qr", "lstsq"
# These put their result where their first operand is, even if that is a host scalar.
_FOLLOWING_FIRST = "logical_and", "logical_or", "logical_xor"
_MIXING = "copy_", "index", "index_put", "index_put_", "_index_put_impl_"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _place(tensor):
    """ "mps", "cpu", or None for what autograd made out of our sight."""
    return getattr(_storage(tensor), "place", None)


def _put(tree, place):
    for tensor in _tensors(tree):
        if place == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        _storage(tensor).place = place
    return tree


class _Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs, name = _tensors((args, kwargs)), func.overloadpacket.__name__
        places = set(map(_place, inputs))
        result = func(*args, **(kwargs or {}))
        if name == "_to_copy" and (kwargs or {}).get("non_blocking"):
            return _put(result, "mps" if "memory_format" in kwargs else "cpu")
        if "mps" not in places or (name in _MIXING and _place(args[0]) == "cpu" and name == "copy_"):
            return _put(result, "cpu") if "cpu" in places else result
        if any(part in name for part in _MISSING):
            raise NotImplementedError(f"MPS lacks {func}.")
        checked = args[:1] if name in _MIXING else inputs
        if any(_place(t) == "cpu" and (t.dim() or name in ("stack", *_MIXING)) for t in checked):
            raise RuntimeError(f"{func} mixes tensors on the CPU and on MPS.")
        if name in _FOLLOWING_FIRST and _place(args[0]) == "cpu":
            raise RuntimeError(f"{func} would write to the CPU from MPS.")
        return _put(result, "mps")


def _copied(tensor, place):
    """The place is coded in arguments that change nothing, so that a recording repeats the move."""
    code = {"memory_format": torch.preserve_format} if place == "mps" else {}
    return _put(torch.ops.aten._to_copy(tensor, non_blocking=True, **code), place)


class _Move(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, place):
        return _copied(tensor, place)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.source = _place(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return _copied(gradient, ctx.source), None


class _Placement(TorchFunctionMode):
    def __init__(self, default):
        super().__init__()
        self.default = default

    def _moved(self, tensor, place, dtype=None, copy=False):
        dtype = dtype or tensor.dtype
        if place == "mps":
            tensor = tensor.to(dtype)
        moved = tensor if (_place(tensor) or "cpu") == place and not copy else _Move.apply(tensor, place)
        return moved.to(dtype)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func == Tensor.device.__get__:
            return MPS if _place(args[0]) == "mps" else func(*args)
        if func in (Tensor.numpy, Tensor.__array__) and _place(args[0]) == "mps" and not kwargs.get("force"):
            raise TypeError("A tensor on MPS cannot be read by NumPy.")
        if func is Tensor.cpu:
            return self._moved(args[0], "cpu")
        if func is Tensor.to:
            rest, copy = args[1:], kwargs.pop("copy", False)
            if rest and isinstance(rest[0], Tensor):
                return self._moved(args[0], _place(rest[0]) or "cpu", rest[0].dtype, copy)
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
            return self._moved(args[0], device.type if device else _place(args[0]) or "cpu", dtype, copy)
        if func is torch._C._nn._parse_to and isinstance(args[0], Tensor):
            return func(_place(args[0]) or "cpu", args[0].dtype)
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return func(*args, **kwargs)
        if func is torch.as_tensor and isinstance(args[0], Tensor):
            device = kwargs.get("device") or _place(args[0]) or "cpu"
            return self._moved(args[0], torch.device(device).type, kwargs.get("dtype"))
        if func is Tensor.new_tensor and "device" not in kwargs:
            return _put(func(*args, **kwargs), _place(args[0]))
        if kwargs.get("device") is None and func not in _device_constructors():
            return func(*args, **kwargs)
        place = torch.device(kwargs.pop("device", None) or self.default).type
        if (generator := kwargs.get("generator")) and generator.device.type != place:
            raise RuntimeError(f"A generator on {generator.device} cannot fill a tensor on {place}.")
        return _put(func(*args, **kwargs), place)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.where = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    device = property(lambda self: self.where)


@contextlib.contextmanager
def apple_silicon(default="cpu"):
    """Tensors on "mps" are CPU tensors with a mark, held to that device's rules.

    `default` is the device of a tensor that names none, as after `torch.set_default_device`.
    """
    streams = {"get_rng_state": lambda _: torch.get_rng_state(), "set_rng_state": lambda *_: None}
    with (
        patch("torch.Generator", _Generator),
        patch.multiple(torch.mps, **streams),
        patch("torch.mps.is_available", lambda: True),
        _Placement(default),
        _Rules(),
    ):
        yield MPS


class Unguarded(TorchFunctionMode):
    """A few methods ask for the CUDA runtime before they dispatch, so they see fake tensors as the CPU's."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        guarded = Tensor.__getitem__, Tensor.contiguous, Tensor.__invert__, Tensor.copy_
        if func not in guarded:
            return func(*args, **(kwargs or {}))
        device, fakes = args[0].device, [t for t in _tensors(args) if isinstance(t, FakeTensor)]
        assert {t.device for t in fakes} == {device}
        for tensor in fakes:
            tensor.fake_device = torch.device("cpu")
        result = func(*args, **(kwargs or {}))
        for tensor in *fakes, result:
            tensor.fake_device = device
        return result


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func is torch.ops.aten._fused_adam_.tensor_lr and kwargs["lr"].dtype != torch.float32:
            raise RuntimeError("expected scalar type Float but found Double")
        result = func(*args, **(kwargs or {}))
        if not func.is_view and _tensors(result):
            self.calls.append((func, *tree_map(self._alias, (args, kwargs or {}, result))))
        elif func._schema.is_mutable:
            self.calls.append((func, *tree_map(self._alias, (args, kwargs or {})), None))
        return result

    def _alias(self, leaf):
        return leaf.detach() if isinstance(leaf, Tensor) else leaf


class _Graph:
    """A replay repeats the captured operations on the same memory, and none of the Python around them."""

    @torch.inference_mode()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=False):
                old.copy_(new)


@contextlib.contextmanager
def cuda_graphs():
    """The parts of `torch.cuda` that a capture uses, for CPU tensors.

    Another GPU has captured before, so the default stream for captures is that one's.
    """
    rehearsed = []

    @contextlib.contextmanager
    def capturing(graph, stream=None, **options):
        if stream is not rehearsed[-1]:
            raise RuntimeError("the stream is of another device, or has not been warmed up")
        with _Tape() as tape:
            yield
        graph.calls = tape.calls

    with patch.multiple(
        torch.cuda,
        device=contextlib.nullcontext,
        Stream=Mock,
        current_stream=Mock,
        stream=lambda stream: contextlib.nullcontext(rehearsed.append(stream)),
        get_sync_debug_mode=Mock(),
        set_sync_debug_mode=Mock(),
        CUDAGraph=_Graph,
        graph=capturing,
    ):
        yield
