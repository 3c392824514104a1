"""Three people have each borrowed things and passed them on. A problem asks who has one of the things."""

import random

# The held-out problems share no name and no thing with those for training.
NAMES = """
    Adam Alex Amy Anna Bill Brian Carol Dan Emily Eric Frank Gary Grace Helen Jack James Jim John Karen Kevin
    Laura Lily Lisa Luke Mark Mary Maya Mike Nick Paul Rachel Robert Ruth Sam Scott Steve Tim Tony Victor
"""
THINGS = """
    axe ball bike book brush camera chair clock coin drill flag hat
    key knife map mirror pen phone radio ring rope saw tent watch
"""
HELD_OUT_NAMES = """
    Alice Ben Bob Chris David Emma Fred George Harry Henry Jane Joe
    Julia Kate Kim Leo Linda Lucy Nancy Oliver Peter Ryan Susan Tom
"""
HELD_OUT_THINGS = """
    basket blanket boat bucket candle coat drum guitar hammer kettle kite ladder lamp shovel spoon umbrella
"""


def training(seed, format_only=False):
    return make_problem(seed, NAMES.split(), THINGS.split()) | {"format_only": format_only}


def held_out(seed):
    return make_problem(seed, HELD_OUT_NAMES.split(), HELD_OUT_THINGS.split())


def make_problem(seed, names, things):
    """Return a prompt and the columns that the agent takes. `loans` says who gave what to whom."""
    rng = random.Random(seed)
    names, things = rng.sample(names, 12), rng.sample(things, 9)
    loans = {names.pop(): {things.pop(): names.pop() for _ in range(3)} for _ in range(3)}
    shown = {person: rng.choice(list(passed_on)) for person, passed_on in loans.items()}
    borrower, wanted = rng.choice(list(shown.items()))
    facts = " ".join(f"{person} borrowed the {thing}." for person, thing in shown.items())
    return {
        "prompt": f"{facts} Who do you ask for the {wanted}? Name only.",
        "loans": loans,
        "borrower": borrower,
        "holder": loans[borrower][wanted],
    }
