"""What a learner thinks of those who offer it groups. It is the learner's own, and binds nobody else."""

import random
from collections import OrderedDict
from collections.abc import Iterable

from ..records import Contribution, Refusal

CHEATING = (Refusal.WRONG_WEIGHTS, Refusal.WRONG_DICE, Refusal.MALFORMED)
_REMEMBERED = 1 << 16
_NEWCOMER, _SMOOTHING, _LUCK = 0.8, 0.2, 0.2


class Trust:
    def __init__(self, seed: bytes, past: Iterable[Contribution] = ()) -> None:
        self._dice = random.Random(seed)
        self._standings = OrderedDict[str, float]()
        for each in past:
            if any(each.rejected.get(why) for why in CHEATING):
                self.shun(each.peer)

    def shun(self, sender: str) -> None:
        self._set(sender, -1.0)

    def is_shunned(self, sender: str) -> bool:
        return self.standing(sender) < 0

    def standing(self, sender: str) -> float:
        """The recent share of its best rollouts that we could have written. A useless offer counts as 0."""
        return self._standings.get(sender, _NEWCOMER)

    def note(self, sender: str, plausible: float) -> None:
        before = self.standing(sender)
        self._set(sender, before + _SMOOTHING * (plausible - before))

    def ranked(self, senders: Iterable[str]) -> list[str]:
        """The best first, with enough luck in it that near equals take turns."""
        heard = sorted(each for each in senders if not self.is_shunned(each))
        return sorted(heard, key=lambda each: -self.standing(each) - _LUCK * self._dice.random())

    def _set(self, sender: str, standing: float) -> None:
        self._standings[sender] = standing
        self._standings.move_to_end(sender)
        if len(self._standings) > _REMEMBERED:
            self._standings.popitem(last=False)
