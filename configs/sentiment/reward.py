"""Any transformers classifier as a reward. Each reward worker loads its own copy, on the CPU, as it imports this."""

from transformers import pipeline

classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def positive(completion: str) -> float:
    """The probability that the text is positive."""
    scores = classify(completion, top_k=None, truncation=True)
    return next(each["score"] for each in scores if each["label"] == "POSITIVE")
