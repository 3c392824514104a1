"""Answer cells, each with replies that are right and replies that are wrong. The labels are a model's.

A row is (cell, right replies, wrong replies).
"""

# ruff: noqa: RUF001


def box(text):
    return rf"So the result is $\boxed{{{text}}}$."


def tag(text):
    return f"<answer>{text}</answer>"


FOR_BOTH = [
    # Marks.
    (
        "40",
        [r"He saves \boxed{40} coins in 5 weeks.", "<answer>40</answer> in 5 weeks"],
        [r"\boxed{5} of 40"],
    ),
    ("5", ["#### 5\nThat is 40 coins.", r"\boxed 5 of 40", r"\fbox{5} of 40"], [r"\boxed{40} in 5 weeks."]),
    ("18", ["#### 18 (9 + 9)", "#### 9 + 9 = 18", "#### 18 eggs in 2 days", "####\n18"], ["#### 9 (of 18)"]),
    ("18", ["#### Step 3: add\n9 + 9 = 18", "\\boxed{18}\n#### Check 2"], ["#### Step 18: add\n9 + 8 = 17"]),
    ("42", ["<answer>42", r"7 of \boxed{42", r"In \boxed{}: 42", r"\boxed{42} \boxed{}"], [r"\boxed{}"]),
    ("42", [r"<answer>It is \boxed{42} in 2 ways</answer>", r"\boxed{\boxed{42}}"], ["<answer></answer>"]),
    (
        "42",
        [r"\boxed{\text{\textbf{42}}}", r"\boxed{{42}}", "<ANSWER> 42 </ANSWER> 1"],
        [box(r"\text{none}")],
    ),
    (
        "40",
        ["<answer>After 5 weeks he has 40 coins.</answer>"],
        ["<answer>After 40 weeks he has 5.</answer>"],
    ),
    (
        "4",
        [r"\boxed{3} is wrong. In fact it is \boxed{4}."],
        [r"\boxed{4} is wrong. In fact it is \boxed{3}."],
    ),
    ("4", [r"\boxed{4} and \boxed{4}"], [r"$\boxed{3}$ or $\boxed{4}$", r"\boxed{3}\boxed{4}", box("3, 4")]),
    ("4", [], [box("3 or 4"), box(r"4 \text{ or } 3"), "#### 4 or 3", "<answer>4 (maybe 3)</answer>"]),
    ("5", [box("x = 5"), box("x_1=5"), box("2 + 3 = 5")], [box("x = 3, y = 5"), box("x > 5"), box(r"\pm 5")]),
    ("3 + 4 = 7 pens.\nSo 2 * 7 = 14.\n#### 14", ["14"], ["7"]),
    (r"We get $x = \boxed{12}$ after 3 steps.", ["It is 12."], ["3"]),
    ("First 3, then 4. The answer is 7.", ["7"], ["4"]),
    # Headings.
    (
        "12",
        [
            "#### ✅ Final Answer:\n**12**",
            "\\boxed{12}\n\n#### ✅ Check\n12-2=10",
            "\\boxed{12}\n\n#### ✅ Checked in 2 ways",
            "#### 🔹 Step 1: Cost\n3*4=12\n\nThe answer is 12.",
            "#### 12 dollars\nIt took 2 steps.",
            "#### **$12**\nIt took 2 steps.",
        ],
        ["#### 🔹 Step 12\nIt is 5.", "#### 12th day\nIt is 5.", "\\boxed{5}\n#### (a) Check 12"],
    ),
    (
        "12",
        [
            f"{heading}\n3*4=12"
            for heading in ("#### (a) Cost", "#### 1️⃣ Cost", "#### 2nd day", "  #### 1: Cost", "#### 第1步")
        ],
        ["#### Step 1 ####\n12 - 2 = 10"],
    ),
    # Sentences in a tag.
    ("45", [tag("3 boxes cost $45."), tag("3个盒子花费45元")], [tag("45 boxes cost $3.")]),
    ("5", [tag("Tom is older by 5 years, or 60 months.")], [tag("Tom is older by 5 years, or 6 years.")]),
    (
        "18",
        [
            tag("16 eggs minus 7 eggs is 9 eggs, so she makes 18 dollars."),
            tag("She needs at least 18 boxes."),
            tag("16 - 3 - 4 = 9 eggs\n9 * 2 = 18"),
            tag("Total cost - $18"),
            tag("1. She sells 9 eggs.\n2. She makes 18 dollars."),
            tag("Whether by bus or train, the 2 trips cost $18."),
            tag("He buys 216 cans, or 18 packs."),
            tag("18 dollars (9 eggs at $2 each)"),
        ],
        [
            tag("18 eggs minus 7 eggs is 11 eggs, so she makes 22 dollars."),
            tag("It is 17 or 18."),
            tag("It is 18 or 17."),
            tag("She has 17 apples or 18 apples."),
            tag("It is 17. Or maybe it is 18."),
            tag("It is 17 (perhaps 18)."),
            tag("17\n18"),
        ],
    ),
    # A solution after "answer:".
    (
        "18",
        [
            "Here is my step-by-step answer:\n\n1. Janet has 16 eggs.\n2. She makes $18.",
            "Answer: Janet has 16 eggs. She sells 9 for $18.",
            "Answer: 16 - 7 = 9\n9 * 2 = 18",
            "The answer is 2 times 9, which is 18.",
        ],
        ["Answer: Janet has 18 eggs. She sells 9.", "Answer: 18 eggs minus 7 eggs leaves 11 eggs."],
    ),
    ("1", ["The answer is 1."], ["Here is my answer:\n\n1. Janet has 16 eggs.\n2. She makes $18."]),
    # Styles.
    (
        "18",
        [box(r"\bf 18"), box(r"\pounds 18"), box(r"\underline{18}"), box(r"\textsf{18}")],
        [box(r"\bf 8")],
    ),
    ("18", [box(r"18\,\rm km"), box(r"\color{red}{18}"), tag("*18*"), "#### <18>"], ["#### <18", "#### >18"]),
    # Two numbers that are no range, choice or sum.
    ("8", ["We round up 7.5 to 8 buses.", "Rounding 7.5 to 8."], ["We need around 7 to 8 buses."]),
    ("2", ["730 days, or 2 years.", tag("730 days, or 2 years.")], ["1 year or 2 years", "1 or 2 years"]),
    ("20", ["In 1 hour, 20 minutes are spent on ads."], ["It takes 1 hour, 20 minutes."]),
    ("3", ["He needs 3 hundred-dollar bills."], ["It is a 3 million-dollar house."]),
    ("50", ["It costs 50p.", "It costs 50c.", "It is R50", "There are 50 cc of water."], ["It costs 5p."]),
    # Signs.
    ("-6", ["结果是-6。", "结果是−6。", "答えは－６です", "结果是负6", "الناتج هو -٦"], ["结果是6。", "٦"]),
    (-2, ["7 - 9 = -2", "7-9=-2", "It is negative 2.", "It is **-2**.", box("- 2")], ["7 - 9 = 2", "4 - 2"]),
    ("-5", ["-$5", "$-5", r"-\$5", "It is –5", "($5.00)"], ["$5", "COVID-5", "(5)"]),
    ("−5", ["-5"], ["5"]),
    ("($1,200)", ["-1200"], ["1200"]),
    ("(-3)", ["-3"], ["3"]),
    ("+2", ["2", box("+2")], ["-2"]),
    ("0", ["0.0", "-0", box("0")], ["1e-9", "0.0000001", box("10^{-20}")]),
    # Digits of other scripts, and separators.
    ("１２３", ["123", "它是１２３个", "१२३", "۱۲۳"], ["12"]),
    ("3.5", ["Es sind 3,5 Liter.", box("3{,}5"), "٣٫٥", "３．５"], ["35", "5", "(3,5)"]),
    (1234567, ["1,234,567", "1 234 567", "1\u202f234\u202f567", "1'234'567", "12,34,567"], ["567", "1,234"]),
    ("1,234,567", ["1.234.567", box(r"1\,234\,567"), box("1{,}234{,}567"), box(r"1,\!234,\!567")], ["1234"]),
    ("$1,234.50", ["1234.5", "1.234,50", "1 234,50"], ["1234", "1.2345"]),
    ("15", ["In 2020, 15 people came.", "Day 3 - 15 apples"], ["The roots are 3, 15."]),
    # Words for large numbers.
    (
        1500000,
        ["1.5 million", "$1.5M", "150万", "15 lakh", box(r"1.5 \text{ million}")],
        ["1.5", "1.5 billion"],
    ),
    ("35000", ["3万5千", "3.5万", "3万5", "35 thousand"], ["3万", "5千"]),
    ("2 billion", ["2,000,000,000", "20亿"], ["2", "2 million"]),
    # Percent.
    ("50%", ["50", "0.5", "50 percent", box(r"50\%"), box(r"\frac{1}{2}"), "百分之50"], ["5", "0.5%"]),
    (12.5, ["12.5%", box(r"12.5\%")], ["0.125", "125%"]),
    (0.125, ["12.5%", "1/8", "8分之1"], ["12.5", "1.25%"]),
    # Units.
    ("12", ["12 m^2", "12 cm²", "12 m2", box(r"12 \text{ cm}^2"), "12 kg of CO2", "12 H₂O"], ["2 m^12"]),
    ("2", ["2 m^3"], ["12 m^2", "12 cm²", "12 kg of CO2", box("2x"), box("2t"), box(r"2\pi"), box("2i")]),
    ("9.8 m/s^2", ["9.8", "9.8 m/s²", box(r"9.8\,\mathrm{m/s^2}")], ["2", "9.8 km/s^2", "9.8 m/s"]),
    ("5 km", ["5", "5 kilometres", "5000 m", "5千米", "$5$ km"], ["5 m", "5 kg", "5000"]),
    ("$0.50", ["50 cents", "0.5"], ["50", "€0.50"]),
    (r"30^\circ", ["30", "30°", "30 degrees", box(r"30^{\circ}")], ["60°"]),
    ("2.5 hours", ["2 hours 30 minutes", "150 minutes"], ["2 hours", "2.5 days"]),
    ("30", ["30 minutes"], ["2 hours and 30 minutes", box(r"\sin 30")]),
    # Exponents, and very small and very large values.
    (
        "2e-6",
        [box(r"2 \times 10^{-6}"), "2×10⁻⁶", "0.000002", "2E-06", "2 * 10**-6", box("2e-6")],
        ["2", "0"],
    ),
    (2e-6, [r"It is $2 \cdot 10^{-6}$ m.", "2 x 10^(-6)"], [box(r"2.4 \times 10^{-6}"), box("2e - 6"), "-6"]),
    (
        "4.5E+33",
        [box(r"4.5 \times 10^{33} \text{ erg/s}"), "45" + "0" * 32],
        ["4.5e32", "45" + "0" * 31 + "1"],
    ),
    ("2.88e-19", [box(r"28.8 \times 10^{-20}")], [box(r"2.89 \times 10^{-19}"), "0", "2.88e-18"]),
    (1000, ["10^3", "10³", box("10^{3}"), "1e3"], ["3", "10"]),
    (2**64, ["18,446,744,073,709,551,616"], ["18446744073709551617", "1.8446744073709552e19"]),
    ("9007199254740993", ["9007199254740993"], ["9007199254740992"]),
    # Floats, fractions and repeating decimals.
    (0.6666666666666666, ["It is 2/3.", box(r"\dfrac{2}{3}"), "0.666667", "⅔"], ["0.67", "0.6", "3"]),
    ("0.666666666666667", ["2/3", box(r"0.\overline{6}"), "0.666...", "0.(6)"], ["0.666", "0.6667"]),
    ("2/3", ["0.6666666667", r"0.\dot{6}", "0.6\u0305", "2/3 ≈ 0.67", "4 / 6"], ["0.66", "0.666668"]),
    (r"0.1\overline{6}", ["1/6", "0.1666…"], ["0.16", r"0.\overline{16}"]),
    ("1/7", ["0.142857...", r"0.\overline{142857}"], ["0.14"]),
    (0.30000000000000004, ["0.3", "3/10"], ["0.30001"]),
    (0.10000000149011612, ["0.1"], ["0.1001"]),
    (42.0, ["42", "42.00", "84/2"], ["42.0000001", "420"]),
    ("123456.7", ["123,456.70"], ["123456.72", "123457"]),
    ("-1./3", [box(r"-\frac{1}{3}"), box(r"\frac{-1}{3}"), box(r"\frac{1}{-3}")], [box(r"-\frac{-1}{3}")]),
    ("2 1/2", ["2.5", "2½", box(r"2\frac{1}{2}"), "2 and 1/2"], ["1/2", "21/2"]),
    # The last number is only a part.
    ("45", [], ["It ends at 9:45", "It is 40-45.", "40 to 45", "between 40 and 45", "44 or 45", "(3, 45)"]),
    ("2", [], [box("2xy"), box("(2, y)"), box(r"2 \text{ or more}"), box(r"\overline{2}"), box("2k")]),
    ("1100", ["1,100"], [box("[1,100]")]),
    ("2024", ["It was in 2024."], ["On 3/5/2024", "5.3.2024"]),
    ("4", ["It rose from 3 to 4."], ["3:4", "3 + 4", r"\sqrt{4}", "√4", "x/4", box("x + 4"), box("4!")]),
]

FOR_NUMBER = [
    *((cell, ["3"], ["-3"]) for cell in ("3.-", "Rs. 3/-", "3 dB", "3 credits", "3-fold")),
    ("50", ["50p", "#### 50p", "R50", "50 cc"], ["#### 50q", "It is 50x."]),
    ("10", ["20-10", "#### 10\nor 3 days", "so...10"], ["ten", "9" * 5000, "10/0", ".10"]),
    (10, ["$10.00", "3 + 7 = 10", "20/2", "1e1"], ["10.5", "100", "= −10", "", "10 or 11", "1/10", "1,010"]),
    ("3", ["3rd", "3x faster"], [r"3\pi", "2^3", r"\frac{x}{3}", r"1\frac{1}{3}"]),
    ("He has 3 + 4 = 7 pens.", ["7"], ["4"]),
    (["7"], ["7"], ["8"]),
    ("1", [], ["1e999999999", "10^{99999999}", "1/0"]),
    ("35000", ["35k"], ["35"]),
    ("18", ["<answer>It is 18!</answer>", "#### 18<|im_end|>", "#### 18 - the total"], ["x - 18"]),
    ("18", ["<answer>18\n\nThis is 9 * 2.</answer>", "#### 18, as there are 2"], ["#### 18 cats and 2 dogs"]),
    ("5", ["0 + 5", "The total (5)."], ["3 + 5", "They won 7-5.", "#### 5 to 6"]),
]

FOR_MATH = [
    ("3.5", [box("3{,}5"), tag("3,5")], [box("3,5"), box("x = 3,5")]),
    ("2", [], [box("2p")]),
    ("1", ["The answer is 1. It took 3 steps.", "**Answer:**\n1 egg\n\nIt took 3 steps."], []),
    ("8", [box("2^3"), box(r"\sqrt{64}"), r"After 3 steps we get $\sqrt{64}$."], [r"After 8 steps: $\pi$."]),
    ("5", ["The answer is 5. It took 3 steps."], ["The answer is 3. It took 5 steps."]),
    ("1e-20", [box(r"\frac{1}{10^{20}}")], [box(r"\frac{2}{10^{20}}"), box(r"\frac{1}{10^{21}}")]),
    (r"\frac{1}{10^{20}}", [box("1e-20")], [box(r"2 \times 10^{-20}"), box("0")]),
    (
        r"\sqrt{2} \times 10^{-20}",
        [box(r"\frac{2 \cdot 10^{-20}}{\sqrt2}")],
        [box(r"\sqrt{3} \times 10^{-20}")],
    ),
    (
        "(1e-7, 2e-7)",
        [box(r"(10^{-7}, 2 \times 10^{-7})")],
        [box("(2e-7, 1e-7)"), box("(0.0000003, 0.0000004)")],
    ),
    ("2^{100}", [str(2**100)], [str(2**100 + 1)]),
    ("2e - 1", [box("2e-1"), box("-1 + 2e")], [box("0.2")]),
    ("np.arcsin(10/13)", [box(r"\arcsin\left(\frac{10}{13}\right)")], [box(r"\arccos(10/13)")]),
    ("x**2 + 1", [box("x^2+1"), "x² + 1"], [box("2x + 1")]),
    (r"2\sqrt{3}", [box(r"\sqrt{12}"), "2√3", box(r"2\sqrt{3} \text{ cm}^2"), "3.464102"], ["3", "3.46"]),
    (r"2\sqrt{3}", [box(r"2\sqrt{3}\ m"), r"<answer>It is $2\sqrt3$.</answer> 1"], [box(r"2\sqrt{3} t")]),
    (r"\frac{\pi}{2}", ["#### π/2", "<answer>pi/2</answer>", "1.5707963267948966"], [box(r"\pi"), "1.57"]),
    (1.4142135623730951, [box(r"\sqrt{2}")], [box(r"\sqrt{3}")]),
    (r"\frac{37}{4} m", [box(r"\frac{37m}{4}"), box("9.25 m")], [box(r"\frac{37}{4}")]),
    (r"\frac{1}{\sqrt{2}}c", [box(r"\frac{c}{\sqrt{2}}")], [box(r"\frac{1}{\sqrt{2}}")]),
    (r"2.2 \tau", [box(r"\frac{11\tau}{5}")], [box("2.2")]),
    ("7.6 Z", [box(r"7.6Z \text{ eV}")], [box("7.6")]),
    ("3e-8 x", [box(r"3 \times 10^{-8} x")], [box(r"4 \times 10^{-8} x")]),
    (r"\frac{x}{3}", [box(r"0.\overline{3}x"), box("0.333333x"), r"\frac{x}{3}"], [box("0.3x")]),
    (r"\frac{1}{3} E_{1}", [box(r"\frac{E_1}{3}")], [box(r"\frac{1}{3}"), box(r"\frac{1}{3} E_{2}")]),
    ("(100,200)", [box("(100, 200)")], [box("100200"), box("-100200")]),
    ("e^{2 i t}", [box("e^{2it}")], [box("e^{it}")]),
    ("2 I_1", [box("I_1 + I_{1}")], [box("2 I_2")]),
    (r"\frac{1}{2} mg", [box(r"\frac{mg}{2}")], [box("0.5")]),
    ("2000", [], [box("2k")]),
    ("y = 3", [box("y=3"), box("3")], [box("x = 3")]),
    ("y = 0.5x + 1", [box(r"y = \frac{x}{2} + 1")], [box("y = 0.5x - 1")]),
    ("2x + y = 0", [box("y + 2x = 0")], [box("0")]),
    ("1+2i", [box("2i + 1"), box(r"1 + 2\mathrm{i}")], [box("3"), box("1-2i")]),
    ("2, 3", [box("3, 2"), r"$\boxed{2}$ and $\boxed{3}$", r"x = \boxed{2} or x = \boxed{3}"], [box("3")]),
    ("3,5", [box("5, 3")], [box("5")]),
    ("(1.5, 2.5, 3)", [box(r"(\frac32, \frac52, 3)"), box("1.5, 2.5, 3")], [box("3, 2.5, 1.5")]),
    ("(−1, 2)", ["答案是 $(-1, 2)$。", "<answer>（－１，２）</answer>"], [box("(1, 2)"), box("(2, -1)")]),
    (r"[0.5, \infty)", [box(r"[\frac12, ∞)")], [box(r"(0.5, \infty)")]),
    ("1 < x < 2.5", [box(r"1 < x < \frac{5}{2}")], [box("1 < x < 2")]),
    (
        r"\begin{pmatrix} 0.5 \\ 1e-8 \end{pmatrix}",
        [box(r"\begin{pmatrix} 1/2 \\ 10^{-8} \end{pmatrix}")],
        [box(r"\begin{pmatrix} 0.5 \\ 0 \end{pmatrix}")],
    ),
    ("3:4", [box("3:4"), box(r"\frac{3}{4}")], [box("4:3"), "4"]),
    ("4:30", ["It ends at 4:30.", box("04:30"), box(r"4{:}30 \text{ pm}")], ["It ends at 2:15", box("9:30")]),
    (r"\text{4:30 p.m.}", ["4:30 PM"], ["4:30 AM", box("3:30 or 4:30")]),
    (r"\text{(B)}", [box("B"), box(r"\textbf{(B)}")], [box("C")]),
    (r"\text{even}", [box("even"), box(r"\text{even}")], [box(r"\text{odd}")]),
    (r"Halving gives $\frac{x}{2}$.", [box("0.5x")], [box("x")]),
]

REFUSED_BY_BOTH = [
    ("1.23457E+11", "lost its last digits"),
    (1.2345678901234568e18, "lost its last digits"),
    ("(5)", "parentheses"),
    *((cell, "parentheses") for cell in ("(5%)", "(5) USD", "¥(5)", "(1.5 million)", "(.5)", "(5).")),
    *((cell, "a minus in front") for cell in ("3-", "3 -", "1,234.50-", "3\u2212", "3\u2014", "#### $3-")),
    *((cell, "a minus in front") for cell in ("3%-", "3 EUR-", "3 CR", "3.00Dr.", "CR 3", "△3", "<3>")),
    ("2024-03-05", "builtin:exact"),
    ("3/5/2024", "builtin:exact"),
    ("3-5", "builtin:exact"),
    ("He saves 40 coins in 5 weeks.", "mark the answer"),
    ([3, 4], "needs one answer"),
    ([[3, 4]], "needs one answer"),
    (float("nan"), "the row has none"),
    (" ", "the row has none"),
]

REFUSED_BY_NUMBER = [
    *((cell, "several numbers") for cell in ("5:45", "3:4", "(3, 4)", "2, 5, 9", "3 or 4", "x = 2, y = 3")),
    *(
        (cell, "use builtin:math")
        for cell in (r"2\sqrt{3}", "2x", "x > 5", "2^3", "1+2i", "np.arcsin(10/13)")
    ),
    *((cell, "finds no number") for cell in ("ten", "CO2", True, float("inf"))),
    ("3,5", "decimal comma"),
    ("(1,200)", "parentheses"),
    ("#### 5:45", "several numbers"),
]

REFUSED_BY_MATH = [(r"\frac{1}{2", "braces")]
