"""Refusing a run that does not fit a machine's memory, with the changes that would make it fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..policy.shape import ModelShape
from ..recipe import Lora
from ..run.resources import format_size
from .footprint import Workload
from .machine import Machine

_LEAST_USEFUL_COMPLETION = 256
_SHRINK_FACTOR = 0.95


class Sizes(NamedTuple):
    """Bytes of a machine's capacity, and of its host memory. Without CUDA, they are the same."""

    device: int
    host: int


@dataclass(frozen=True)
class LeastNeed:
    """The least memory in which a trainer and its local workers, or workers alone, can run."""

    machine: Machine
    shape: ModelShape
    workload: Workload
    trainers: int = 1
    workers: int = 0

    @property
    def sizes(self) -> Sizes:
        """The bytes that they take."""
        machine = self.machine
        run = self.shape, self.workload
        footprints = machine.footprints(*run)
        trainer_options = [footprints.trainer(plan) for plan in machine.trainer_options(*run)]
        trainer = next(filter(machine.fits, reversed(trainer_options)), trainer_options[-1])
        worker = footprints.worker(machine.worker_options(*run)[-1])
        processes = [trainer] * self.trainers + [worker] * self.workers
        return Sizes(sum(map(machine.need, processes)), sum(map(machine.host_need, processes)))

    @property
    def fits(self) -> bool:
        """Whether the machine has that much."""
        need, host_need = self.sizes
        return need <= self.machine.capacity and host_need <= self.machine.host

    def lack(self) -> str:
        """Return a sentence that says how much memory is needed, and how much there is."""
        machine = self.machine
        need, host_need = self.sizes
        if need > machine.capacity:
            memory = "GPU memory" if machine.kind == "cuda" else "memory"
            sizes = f"{format_size(need)} of {memory}, and {machine.limit} {format_size(machine.capacity)}"
        else:
            sizes = f"{format_size(host_need)} of host memory, and there is {format_size(machine.host)}"
        if self.trainers != 1:
            return f"The run takes at least {sizes}."
        with_workers = {0: "", 1: " with a local worker"}.get(
            self.workers, f" with {self.workers} local workers"
        )
        return f"A trainer{with_workers} takes at least {sizes}."

    def shortfall(self) -> str:
        """Return a message that says what does not fit, and what would. It is empty if all fits."""
        if self.fits:
            return ""
        if not self.trainers:
            return self.lack() + (" It would fit with --device cpu." if self._fits_on_cpu else "")
        remedies = "; ".join(self._remedies())
        return (
            f"{self.lack()} That is for {_format_weights(self.shape.weights)} weights and "
            f"completions of {self.workload.completion_tokens:,} tokens. Any of these would fit: {remedies}."
        )

    @property
    def _fits_on_cpu(self) -> bool:
        host = self.machine.host
        return self.machine.kind == "cuda" and replace(self, machine=Machine("cpu", host, host)).fits

    def _remedies(self) -> Iterator[str]:
        """Yield each change that would make the run fit."""
        shape = self.shape
        alone = replace(self, workers=0)
        if self.workers and alone.fits:
            yield "--workers 0 and workers on other machines"
        if not shape.adapter:
            with_lora = replace(shape, adapter=_default_adapter_size(shape))
            if replace(self, shape=with_lora).fits:
                yield "a [lora] section"
            elif replace(alone, shape=with_lora).fits:
                yield "a [lora] section and --workers 0"
        if tokens := self._completion_that_fits():
            yield f"sampling.max_tokens = {tokens}"
        if self._fits_on_cpu:
            yield "--device cpu (far slower)"
        if weights := self._model_that_fits():
            yield f"a model of about {_format_weights(weights)} weights or fewer"
        yield "more memory, or several GPUs under torchrun"

    def _completion_that_fits(self) -> int | None:
        tokens = self.workload.completion_tokens
        while (tokens := tokens // 2) >= _LEAST_USEFUL_COMPLETION:
            if replace(self, workload=replace(self.workload, completion_tokens=tokens)).fits:
                return tokens
        return None

    def _model_that_fits(self) -> int | None:
        """Find the size of the largest model of this one's proportions that fits."""
        factor = 1.0
        while (factor := factor * _SHRINK_FACTOR) > 0.1:
            smaller = self.shape.scaled(factor)
            if replace(self, shape=smaller).fits:
                return smaller.weights
        return None


def _default_adapter_size(shape: ModelShape) -> int:
    """Estimate the size of a default adapter: the inputs and outputs of seven matrices in each layer."""
    widths = 7 * shape.hidden + 2 * shape.query_width + 2 * shape.key_width + 3 * shape.mlp_width
    return Lora().rank * shape.layers * widths


def _format_weights(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
