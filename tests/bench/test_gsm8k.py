import pytest
import torch
import transformers

from tests import tiny

SHORT = "--run.steps=1 --rollout.prompts-per-step=4 --rollout.max-new-tokens=4 --reward.workers=1"


def test_both_precisions_are_trained_and_judged(run_script, folder, tmp_path):
    rows = [{"question": f"w{number}", "answer": f"So.\n#### {number}"} for number in range(10, 16)]
    files = tiny.write_rows(tmp_path / "train.jsonl", rows[:4]), tiny.write_rows(tmp_path / "test.jsonl", rows[4:])
    flags = f"--model.path={folder}", "--data.max-prompt-tokens=40", *SHORT.split()
    outcome = run_script("gsm8k", *files, "--output", tmp_path, *flags, DEVICE="cpu", LEAST_GAIN=2)
    assert [line.get("model") for line in outcome.lines] == ["start", "bfloat16", "float16", None]
    assert outcome.exit.startswith("bf16 gains") and (tmp_path / "gsm8k.png").exists()


def test_decoding_in_stages_equals_decoding_at_once(load_script, folder, monkeypatch):
    script, prompts = load_script("gsm8k"), [[9, 10, 11, 12], [13], [14, 15]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    for name, value in {"STAGE_TOKENS": 3, "BATCH": 2, "DEVICE": "cpu"}.items():
        monkeypatch.setattr(script, name, value)
    model = tiny.load_reference(folder)
    alone = [model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :] for ids in prompts]
    staged = script.complete(model, tokenizer, prompts, 8)
    assert [ids[: len(expected)] for ids, expected in zip(staged, alone, strict=True)] == [x.tolist() for x in alone]
    assert max(map(len, staged)) == 8


@pytest.mark.parametrize(
    ("text", "right_as"),
    [
        (r"7, so \boxed{\$1{,}200.00} for 3 days", "boxed any_format lenient"),
        ("So it is 1,200.", "any_format lenient"),
        ("7\nSo it is 1,200 in 3 days.\n", "lenient"),
        ("1200\nSo it is 12.", ""),
        (r"\boxed{1200} or rather \boxed{12}, not 1200", ""),
        ("No idea", ""),
    ],
)
def test_format_is_told_from_arithmetic(load_script, text, right_as):
    marks = load_script("gsm8k").mark([text], ["2 * 600\n#### 1,200"])
    assert [kind for kind, [is_right] in marks.items() if is_right] == right_as.split()
