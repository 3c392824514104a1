"""A tool is a function with types and a docstring. The model is shown both."""

import random

PRICES = {"anvil": 317, "bucket": 23, "compass": 58, "ladder": 146, "lantern": 79, "saddle": 462}


def price(item: str) -> int:
    """Look up what one item costs."""
    return PRICES[item.lower().removesuffix("s")]


def order(seed):
    """A function that takes a seed is an endless source of tasks."""
    dice = random.Random(seed)
    item, count = dice.choice(list(PRICES)), dice.randrange(2, 1000)
    return {"prompt": f"What do {count} {item}s cost?", "answer": count * PRICES[item]}
