"""All that passes between the processes of a `torch.distributed` group. One rank alone sends nothing."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, distributed

from torchmc.diagnostics.mixing import by_coordinate
from torchmc.trees import each

_SEED_STRIDE = 0x9E3779B97F4A7C15


def _wire(group: Any, device: torch.device) -> torch.device:
    """Where tensors are sent from. The host comes first: its timeouts raise, and NCCL's end the process."""
    kinds = [entry.partition(":")[0] for entry in distributed.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return (
        device if device.type in kinds else torch.device(kinds[0], torch.accelerator.current_device_index())
    )


class Ranks:
    """Chains are dealt out in equal, consecutive shares. Every rank must make the same calls, in order."""

    def __init__(self, group: Any = None, device: torch.device | str = "cpu") -> None:
        """`group` is a weak reference."""
        self.group, self._device = group, torch.device(device)
        group = group and self._live_group()
        self.size: int = 1 if group is None else group.size()
        self.rank: int = 0 if group is None else group.rank()
        self._wire = torch.device("cpu") if group is None else _wire(group, self._device)
        self._all_told: Exception | None = None

    def generator(self, seed: int | None) -> torch.Generator:
        """This rank's own random stream."""
        generator = torch.Generator(self._device)
        return generator.manual_seed(
            generator.seed() if seed is None else (seed + self.rank * _SEED_STRIDE) % 2**64
        )

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all, and none is left waiting for that one."""
        try:
            yield
        except Exception as error:
            if error is not self._all_told:
                with suppress(Exception):  # The first error is the one to report.
                    self._roll_call(error)
            raise
        else:
            self._roll_call()
        finally:
            self._all_told = None

    def own[Tree](self, tree: Tree, axis: int = 0) -> Tree:
        """This rank's share of the chains on `axis`."""
        return tree if self.size == 1 else each(lambda t: t.tensor_split(self.size, axis)[self.rank], tree)

    def gathered[Tree](self, tree: Tree, axis: int = 0) -> Tree:
        """Undo `own`."""

        def gather(tensor: Tensor) -> Tensor:
            sent = tensor.to(self._wire).contiguous()
            parts = [torch.empty_like(sent) for _ in range(self.size)]
            self._call(distributed.all_gather, parts, sent)
            return torch.cat(parts, axis).to(tensor.device)

        return tree if self.size == 1 else each(gather, tree)

    def reduced(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self._wire, copy=True, memory_format=torch.contiguous_format)
        self._call(distributed.all_reduce, total, getattr(distributed.ReduceOp, operation))
        return total.to(tensor.device)

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.reduced(torch.tensor(int(flag), device="cpu")))

    def agreed[Value](self, value: Value) -> Value:
        """The first rank's value."""
        if self.size == 1:
            return value
        box = [None if self.rank else self._packed(value)]
        self._call(distributed.broadcast_object_list, box, group_src=0, device=self._wire)
        return self._unpacked(box[0]) if self.rank else value

    def require_alike(self, settings: Any, alike: bool = True) -> None:
        """Ranks that differ would wait on each other for ever, or pool draws of different posteriors."""
        if self.any(self.agreed(settings) != settings or not alike):
            raise ValueError(
                "The ranks differ in log_prob, its data or the options. Each must make the same call on all "
                "of the data, since they share out the chains."
            )

    def collected[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on the first; elsewhere, nothing."""
        if self.size == 1:
            return [value]
        box: Any = None if self.rank else [None] * self.size
        self._call(distributed.gather_object, self._packed(value), box, group_dst=0)
        return [self._unpacked(part) for part in box or ()]

    def dealt[Value](self, values: list[Value]) -> Value:
        """Undo `collected`."""
        if self.size == 1:
            return values[0]
        box, sent = [None], None if self.rank else list(map(self._packed, values))
        self._call(distributed.scatter_object_list, box, sent, group_src=0)
        return self._unpacked(box[0])

    def by_coordinate[Measures](self, measure: Callable[[Tensor], Measures], *pages: Tensor) -> Measures:
        """As `mixing.by_coordinate`, over all chains. Each rank trades its chains for some columns."""
        if self.size == 1:
            return by_coordinate(measure, *pages)
        width = pages[0].shape[-1]
        columns = torch.arange(-(-width // self.size) * self.size, device=pages[0].device) % width
        sent = torch.cat([page.permute(2, 1, 0)[columns] for page in pages], -1).to(self._wire).contiguous()
        received = torch.empty_like(sent)
        self._call(distributed.all_to_all_single, received, sent)
        page = received.unflatten(0, (self.size, -1)).permute(3, 0, 2, 1).flatten(1, 2)
        return each(lambda t: t[:width], self.gathered(by_coordinate(measure, page)))

    def _live_group(self) -> Any:
        if (group := self.group()) is None:
            raise RuntimeError("The process group has been destroyed. Gather and sample before that.")
        return group

    def _roll_call(self, error: Exception | None = None) -> None:
        """Comes before every exchange, so that a rank that has failed can answer any of them."""
        if self.size == 1:
            return
        first = torch.tensor(self.size if error is None else self.rank, device=self._wire)
        self._exchange(distributed.all_reduce, first, distributed.ReduceOp.MIN)
        if (failed := int(first)) == self.size:
            return
        # An exception itself may not survive pickling.
        box = [isinstance(error, ValueError), f"Rank {failed} raised {type(error).__name__}: {error}"]
        self._exchange(distributed.broadcast_object_list, box, group_src=failed, device=self._wire)
        self._all_told = (ValueError if box[0] else RuntimeError)(box[1])
        raise self._all_told

    def _call(self, collective: Callable[..., Any], *args: Any, **options: Any) -> None:
        self._roll_call()
        self._exchange(collective, *args, **options)

    def _exchange(self, collective: Callable[..., Any], *args: Any, **options: Any) -> None:
        group = self._live_group()
        try:
            collective(*args, group=group, **options)
        except RuntimeError as error:
            self._all_told = error
            error.add_note(
                f"Rank {self.rank} lost touch with another rank, which has died or stalled. If the run had a "
                "checkpoint, start all ranks again to resume."
            )
            raise

    def _packed(self, value: Any) -> bytes:
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()

    def _unpacked(self, content: Any) -> Any:
        """What was on the sender's accelerator goes onto ours."""

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        return torch.load(io.BytesIO(content), place, weights_only=False)


ALONE = Ranks()
