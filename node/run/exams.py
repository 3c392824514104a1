"""What each examined version said to the held-out tasks. It stays in the folder of the trainer that asked."""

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


class Exam(Document):
    KIND: ClassVar[str] = "exam"

    samples: tuple[Sample, ...]

    @property
    def reward(self) -> float | None:
        valid = [sample.reward for sample in self.samples if sample.reward is not None]
        return fmean(valid) if valid else None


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
