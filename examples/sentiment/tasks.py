"""The first words of reviews, which stop just before the opinion."""

import itertools

OPENINGS = ("I thought", "I felt", "We agreed", "Critics said", "Overall,", "Honestly,")
WORKS = ("film", "movie", "book", "novel", "show", "play", "series", "game")
PARTS = ("plot", "ending", "story", "dialogue", "opening", "hero", "villain", "pacing", "humor", "setting")


def rows():
    for opening, work, part in itertools.product(OPENINGS, WORKS, PARTS):
        yield {"prompt": f"{opening} this {work}'s {part} was"}
