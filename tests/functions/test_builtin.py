import random
from fractions import Fraction

import pytest

from minirl.functions import answers
from minirl.functions.builtin import doubts_about_math, exact, length_penalty, math, think_format, valid_json

SOLUTION = "She has 48/2 = <<48/2=24>>24 left, and 3 more.\n#### 1,234"


@pytest.fixture(params=["with math-verify", "without"])
def either_way(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(answers, "has_math_verify", lambda: False)


@pytest.mark.parametrize(
    ("completion", "reference"),
    [
        ("It costs $1,234.00", SOLUTION),
        (SOLUTION, 1234.0),
        ("So the answer is 18.", "18"),
        ("18", "18."),
        ("It falls to -3", "-3"),
        ("The loss is \N{MINUS SIGN}$3.", -3),
        ("That leaves 5-3", "3"),
        ("She needs 3 or more bags, so she pays $18.", "18"),
        ("Half of 36, or 18, are girls.", "18"),
        ("After day 3, 18 apples remain.", "18"),
        ("Total = 9*2\n18", "18"),
        ("Day 1: 9\nDay 2: 18", "18"),
        (r"\boxed{18 \text{ cm}^2}", "18"),
        ("The area is 18 m^2.", "18"),
        ("It is the 18th", "18"),
        ("#### 18 dollars\nThis is the result of 9*2", "18"),
        ("<answer>Janet\u2019s total is 18</answer>", "18"),
        ("The answer is...18", "18"),
        (r"\boxed{- 3}", "-3"),
        (r"\boxed{\$1.5 \text{ million}}", "1,500,000"),
        (r"\boxed{18}", '["18", "19"]'),
        (r"\boxed{2} and \boxed{1}", "\\boxed{7} is y.\nSo x is \\boxed{1} or \\boxed{2}"),
        ("1/2", "0.5"),
        ("1/2", "50%"),
        ("50%", "0.5"),
        ("50 percent", "1/2"),
        (r"\boxed{50\%}", "50"),
        (r"\boxed{-\dfrac{1}{2}}", "-.5"),
        (r"\boxed{\frac12}, after 3 steps", r"\frac{2}{4}"),
        (r"\boxed{\$1{,}234} and \boxed{1234.0}", "$1,234"),
        (r"\boxed{x = 18 \text{ cm}}", "18"),
        ("<answer> 18 eggs </answer> in 2 days", "18"),
        (r"<answer>9 * 2 = \boxed{18}</answer>", "18"),
        ("#### 1. Add up\n9 + 9\n#### 18\nI used 2 steps.", "18"),
        ("#### Step 1\nShe gets **18** dollars.", "18"),
        (r"<think>\boxed{17}?</think>18", "18"),
        (r"\[ 9 \times 2 = 18 \]", "18"),
        ("He has 3 cats and then buys 18", ["7", "18"]),
        ("答案是18。", "18"),
        ("18", "Twice 9 is what she has, so 18."),
        (r"\boxed{2\sqrt{3}}", r"2 \sqrt{3}"),
        ("<answer>yes</answer>", "yes"),
    ],
)
def test_math_takes_a_right_answer_however_it_is_written(either_way, completion, reference):
    assert math(completion, reference) == 1


@pytest.mark.parametrize(
    "completion",
    [
        *("17 or 18", "It is 17, or maybe 18.", "16, 17, 18", "17 18", "17\n18", "17 and 18", "17,18", "17; 18; 18"),
        *(r"\boxed{17} \boxed{18}", r"\boxed{18} \boxed{17}", r"\boxed{17, 18}", r"\boxed{18 \text{ or } 17}"),
        *("#### 17\n#### 18", "#### 17 #### 18", "#### 17 or 18", "<answer>17</answer><answer>18</answer>"),
        *(r"<answer>17</answer> \boxed{18}", r"\boxed{x = 17, x = 18}", "17 eggs or 18 eggs"),
        *(
            r"\boxed{x=17; x=18}",
            r"\boxed{x=17 or x=18}",
            "- 17\n- 18",
            "1. 17\n2. 18",
            "Answer: 17\nAnswer: 18",
            "16-18",
        ),
        *("16 dollars, 17 dollars, 18 dollars", r"\boxed{x != 18}", r"\boxed{18 - i}", r"\boxed{n / 18}", "√18", "18π"),
        *(r"\boxed{sqrt(18)}", r"\boxed{- 18}", r"\boxed{18 \text{ million}}", r"\boxed{\text{not } 18}"),
        *("-18", "180", "1.8", "18.5", "18/5", "18/0", "18,000", r"\boxed{17} so not 18", "<think>18", "", r"\boxed{}"),
        *(r"\boxed{\sqrt{18}}", r"\boxed{18x}", r"\boxed{18\pi}", r"\boxed{18^2}", r"$\sqrt{18}$", "2^18", "18^2"),
    ],
)
def test_math_gives_nothing_for_a_list_or_a_near_miss(either_way, completion):
    assert math(completion, "#### 18") == 0


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *[("x^2-y^2=1", "x^2+y^2=1"), ("5x-7y+4=0", "x+y=0"), ("x >= 3", "x <= 3"), ("3 - x", "x - 3"), ("5", "x - 5")],
        *[("2ab", "2xy"), (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"), ("ACB", "ABC"), ("0.0000001", "10^{-8}")],
        ("2", r"So x is \boxed{1} or \boxed{2}"),
    ],
)
def test_a_formula_is_not_taken_for_a_number_in_it(either_way, answer, reference):
    assert math(rf"\boxed{{{answer}}}", reference) == 0


def test_answers_that_math_may_misread_are_pointed_out(monkeypatch):
    monkeypatch.setattr("minirl.functions.builtin.has_math_verify", lambda: False)
    comma, symbolic = doubts_about_math({"line 1": SOLUTION, "line 2": "x + 1", "line 3": "12,5", "line 4": 7})
    assert comma.startswith("line 3: math reads the answer 12,5 as a list") and "first at line 2" in symbolic


def test_symbolic_answers_go_to_math_verify():
    assert math(r"\boxed{\frac{\sqrt{2}}{2}}", r"so it is \boxed{\frac{1}{\sqrt{2}}}.") == 1
    assert math(r"It is $\sqrt{12}$.", r"2\sqrt{3}") == 1
    assert math(r"\boxed{2^4 + 2}", "18") == 1
    assert math(r"\boxed{2}", r"\sqrt{2}") == math(r"\boxed{x + 2}", "x + 1") == 0


def spell(value, generator):
    plain = f"{float(value):.2f}"
    spellings = [plain, plain + "0", f"{float(value):,.2f}", f"${plain}", f"{value.numerator}/{value.denominator}"]
    spellings += [rf"\frac{{{value.numerator}}}{{{value.denominator}}}", f"{value * 100}%"]
    frames = ["The total is {}.", "3 + 4 = 7\n#### {}", r"$\boxed{{{}}}$ after 2 tries", "<answer>{}</answer> 5", "{}"]
    return generator.choice(frames).format(generator.choice(spellings))


@pytest.mark.parametrize("seed", range(5))
def test_any_spelling_of_a_number_equals_any_other_and_no_other_number(seed):
    generator = random.Random(seed)
    for _ in range(200):
        value = Fraction(generator.randint(-(10 ** generator.randint(1, 10)), 10**8), generator.choice([1, 4, 100]))
        other = value + generator.choice([1, -1, Fraction(1, 100), value or 1])
        said, reference, wrong = spell(value, generator), spell(value, generator), spell(other, generator)
        assert (math(said, reference), math(wrong, reference)) == (1, 0), (said, reference, wrong)


@pytest.mark.parametrize("seed", range(3))
def test_no_text_makes_the_parser_fail(seed, monkeypatch):
    monkeypatch.setattr(answers, "has_math_verify", lambda: False)
    generator = random.Random(seed)
    pieces = [
        r"\boxed{",
        r"\frac",
        "####",
        "<answer>",
        "</answer>",
        "</think>",
        "9" * 5000,
        " or ",
        *"{}$%/-.,=e^01 \n٣",
    ]
    for _ in range(500):
        text = "".join(generator.choices(pieces, k=generator.randint(0, 12)))
        assert math(text, "777") == 0
        assert math(rf"{text}</think>\boxed{{777}}", "777") == 1
        assert math("777", text) == 0


@pytest.mark.parametrize("piece", [r"\boxed{", "1 ", "1,", " ", "#### ", "<answer>", "or ", "$", "a.", r"\(", "####\n"])
def test_a_completion_that_repeats_itself_is_no_trouble(piece):
    assert math(f"7 {piece * 20_000} x 8", "7") == math(f"<answer>{piece * 300}8 \\</answer>", "7") == 0


def test_exact():
    assert [exact(text, "é 4") for text in (" é 4\n", "<think>x</think>e\u0301 4", "É 4", "é 4.")] == [1, 1, 0, 0]
    assert (exact("42", 42.0), exact("42", None)) == (1, None)


def test_json():
    texts = '{"a": 1, "b": 2}', '```json\n{"a": 1}\n```', '["a", "b"]', "7", '{"a": NaN}', '{"a": 1} ok', "[" * 9999
    assert [valid_json(text) for text in texts] == [1, 1, 1, 0, 0, 0, 0]
    for keys in (["a", "b"], '["a", "b"]', "a, b"):
        assert [valid_json(text, keys) for text in texts] == [1, 0, 0, 0, 0, 0, 0]


def test_think_format():
    assert think_format("<think>a</think>b") == think_format("a</think>b", "user: q <think>\n") == 1
    wrong = "a</think>b", "<think>a</think>", "<think></think>b", "b<think>a</think>b", "<think>a</think>b</think>"
    assert not any(map(think_format, wrong))


def test_length_penalty():
    assert length_penalty("", [1, 2], 8) == -0.25
