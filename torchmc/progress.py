"""The progress bar."""

from collections.abc import Callable

from tqdm.auto import tqdm


class Progress:
    """Warmup has no known length, so its bar counts gradients; sampling counts draws per chain."""

    def __init__(self, shown: bool) -> None:
        self._bar = tqdm(unit=" gradients", unit_scale=True, dynamic_ncols=True) if shown else None

    def warmup(self, phase: str, gradients: int) -> None:
        self.count(f"warmup: {phase}", gradients)

    def count(self, phase: str, gradients: int) -> None:
        if self._bar is not None:
            if self._bar.total is not None:
                self._bar.unit, self._bar.unit_scale, self._bar.total = " gradients", True, None
                self._bar.set_postfix_str("", refresh=False)
            self._bar.set_description_str(phase, refresh=False)
            self._bar.update(gradients - self._bar.n)

    def sampling(self, draws: int, planned: int, status: Callable[[], str]) -> None:
        if self._bar is not None:
            self._bar.set_description_str("sampling", refresh=False)
            self._bar.set_postfix_str(status(), refresh=False)
            if self._bar.total is None:
                self._bar.unit, self._bar.unit_scale = " draws", False
                self._bar.reset(planned)
            self._bar.total = planned
            self._bar.update(min(draws, planned) - self._bar.n)

    def observations(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.unit, self._bar.unit_scale, self._bar.total = " observations", False, total
            self._bar.refresh()
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
