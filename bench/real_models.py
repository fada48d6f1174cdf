"""Hold real models against transformers on a CPU, and print a JSON line for each.

    pip install transformers
    python bench/real_models.py [MODEL ...]

minirl samples for a conversation in fp32. The script exits with 1 unless its prompt's ids are transformers', and both
the sampler's and the trainer's log-probabilities are within `TOLERANCE` of transformers'.
"""

import argparse
import json
import sys
from typing import Any

import torch
import transformers

import minirl

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
]
CONVERSATION = [
    {"role": "user", "content": "What is 17 times 3?"},
    {"role": "assistant", "content": "51"},
    {"role": "user", "content": "Explain that to a child, in a few sentences."},
]
NEW_TOKENS, TOLERANCE = 40, 1e-3


@torch.no_grad()
def compare(name: str) -> dict[str, Any]:
    settings = {"model.path": name, "rollout.max_new_tokens": NEW_TOKENS, "rollout.group_size": 2}
    settings |= {"rollout.prompts_per_step": 1}
    episodes = minirl.Sampler(minirl.configure(settings=settings), device="cpu").sample([CONVERSATION])
    ours = {
        "sampler": torch.tensor([value for episode in episodes for value in episode.logprobs]),
        "trainer": torch.cat(minirl.Model(name, device="cpu")(episodes)),
    }

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = []
    for episode in episodes:
        logits = model(torch.tensor([episode.prompt_ids + episode.completion_ids])).logits[0]
        logprobs = logits[len(episode.prompt_ids) - 1 : -1, : len(tokenizer)].log_softmax(dim=-1)
        expected.append(logprobs[range(len(logprobs)), episode.completion_ids])
    gaps = {f"{who}_gap": (values - torch.cat(expected)).abs().max().item() for who, values in ours.items()}
    same_prompt = episodes[0].prompt_ids == prompt
    result = {"model": name, "ok": same_prompt and max(gaps.values()) < TOLERANCE, "same_prompt": same_prompt}
    return result | gaps | {"tokens": len(ours["sampler"]), "text": tokenizer.decode(episodes[0].completion_ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="folders, or names on the hub")
    failed = []
    for name in parser.parse_args().models:
        print(json.dumps(result := compare(name)), flush=True)
        failed += [] if result["ok"] else [name]
    if failed:
        sys.exit(f"These differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
