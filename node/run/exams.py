"""What each examined version said to the held-out tasks. It stays in the folder of the trainer that asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from ...swarm.files import write_durably
from ...swarm.wire import Document, Message


class Sample(Message):
    prompt: str
    completion: str
    reward: float | None


def floor_of(rewards: Iterable[float | None]) -> float:
    """Choose what a sample without a score counts as: 0, or the lowest reward seen if that is less."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


def mean_reward(rewards: Sequence[float | None], floor: float) -> float | None:
    """Average over every sample, so that a failure cannot raise the mean. None if none was scored."""
    if all(reward is None for reward in rewards):
        return None
    return fmean(floor if reward is None else reward for reward in rewards)


class Exam(Document):
    KIND: ClassVar[str] = "exam"

    samples: tuple[Sample, ...]
    floor: float | None = None
    """What a sample without a score counts as. None in an exam that left such samples out."""

    @property
    def scored(self) -> int:
        return sum(sample.reward is not None for sample in self.samples)

    @property
    def reward(self) -> float | None:
        """The mean, as the commit of its step has it."""
        rewards = [sample.reward for sample in self.samples]
        if self.floor is None:
            rewards = [reward for reward in rewards if reward is not None]
        return mean_reward(rewards, self.floor or 0.0)


@dataclass(frozen=True)
class Exams:
    run_folder: Path

    def save(self, step: int, exam: Exam) -> None:
        self._folder.mkdir(exist_ok=True)
        write_durably(self._folder / str(step), exam.encode())

    def load(self, step: int) -> Exam:
        return Exam.decode((self._folder / str(step)).read_bytes())

    def size(self, step: int) -> int:
        return (self._folder / str(step)).stat().st_size

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    @property
    def _folder(self) -> Path:
        return self.run_folder / "exams"
