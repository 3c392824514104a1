"""Reading the answer in a reply or in a task's `answer` column. Nothing here evaluates text.

| Module | Job |
|---|---|
| `marks` | finds what `\\boxed{}`, `<answer>` or `####` marks as the answer |
| `notation` | rewrites Unicode and LaTeX into one spelling |
| `numerals` | finds the numbers in a text, and their values |
| `units` | reads the unit after a number |
| `quantity` | says whether two numbers are equal |
| `reading` | chooses the number that a reply or an answer cell gives |
| `formulas` | prepares answers and replies for math-verify |

Replies are strangers' text, so every pattern must take time in proportion to the text's length.
"""
