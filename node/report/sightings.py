"""What the trainers see right now, as they report it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sightings:
    pass
