import pytest

from minirl.functions.builtin import exact, length_penalty, math, think_format, valid_json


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


@pytest.mark.parametrize(
    ("reward", "text", "column"), [(math, r"\boxed{144}", "144"), (exact, "144", "144"), (valid_json, "{}", None)]
)
def test_reasoning_that_the_prompt_opened_has_to_end(reward, text, column):
    opened = "user: How many?\nassistant: <think>\n"
    assert reward(text, column, prompt_text=opened) == 0
    assert reward(f"Hm.</think>{text}", column, prompt_text=opened) == 1
    assert reward(text, column, prompt_text="assistant: <think>\n\n</think>\n\n") == 1
    assert reward(text, column, prompt_text="user: You may use <think> tags.\nassistant:") == 1


@pytest.mark.parametrize("reward", [math, exact])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("['Paris', 'paris']", "Paris", "Rome"),
        ("['Lutetia' \"Paris\"\n 'paris']", "Paris", "LutetiaParisparis"),
        ({"text": ["Paris"], "answer_start": [7]}, "Paris", "7"),
        ('{"text": ["Paris"], "answer_start": [7]}', "Paris", "7"),
        ("{'text': array(['Paris'], dtype=object), 'answer_start': array([7], dtype=int32)}", "Paris", "7"),
        ([{"text": "Paris", "answer_start": 7}], "Paris", "7"),
        ({"value": "Paris", "aliases": ["Lutetia"], "type": "WikipediaEntity"}, "Lutetia", "WikipediaEntity"),
        ("\uff11\uff18", "18", "19"),
        ("18", "\uff11\uff18", "\uff11\uff19"),
        ("[18]", "18", "19"),
        (True, "true", "false"),
        (False, "False", "True"),
        ("[1, 2]", "[1, 2]", "2"),
    ],
)
def test_answers_are_read_as_data_sets_hold_them(reward, answer, right, wrong):
    assert (reward(right, answer), reward(wrong, answer)) == (1, 0)


def test_exact_also_takes_a_list_as_it_is_spelled():
    assert exact("['a', 'b']", "['a', 'b']") == exact("[]", "[]") == 1
