"""The quickstart's reward. A function names the arguments that it wants: here, two of the row's columns."""

import re


def names_last_word(completion: str, answer: str, words: list[str]) -> float:
    """1 if the reply ends with the answer and names no other word of the list, case and punctuation aside."""
    said = re.findall(r"[^\W_]+", completion.lower())
    others = set(words) - {answer}
    return float(said[-1:] == [answer] and others.isdisjoint(said))
