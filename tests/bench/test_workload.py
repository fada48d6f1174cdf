import pytest
import torch
import transformers

from tests import tiny


def test_the_prompts_have_the_stated_lengths_and_the_end_token_the_stated_rate(load_script, workloads):
    script, folder = load_script("workload"), workloads / "tiny"
    workload, chats = script.WORKLOADS["tiny"], [row["prompt"] for row in script.read_rows(folder)]
    tokenizer = tiny.tokenizer_of(folder / "model")
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    shortest, longest = workload.prompt_tokens
    assert len(prompts) == 16 * workload.prompts_per_step
    assert all(shortest <= len(prompt) <= longest for prompt in prompts)

    with torch.no_grad():
        logits = tiny.load_reference(folder / "model")(torch.tensor([prompt[:shortest] for prompt in prompts])).logits
    end_rate = logits.softmax(dim=-1)[..., script.END].mean().item()
    assert end_rate == pytest.approx(1 / workload.mean_completion, rel=0.15)


def test_the_reward_model_is_the_policy_under_a_scalar_head(load_script, workloads, tmp_path):
    (tmp_path / "model").symlink_to(workloads / "tiny/model")
    load_script("workload").write_reward_model(tmp_path)
    reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward-model")
    policy = tiny.load_reference(tmp_path / "model")
    assert reward_model.score.out_features == 1
    assert torch.equal(reward_model.model.embed_tokens.weight.float(), policy.model.embed_tokens.weight)


def test_the_multimodal_copy_has_the_same_text_weights(load_script, tmp_path):
    source = tiny.write_model(tmp_path / "model", "qwen3_5_text", **tiny.QWEN3_5)
    load_script("workload").write_multimodal(tmp_path)
    wrapped = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "multimodal")
    tokens = torch.arange(8, 20)[None]
    assert tiny.error(wrapped(tokens).logits, tiny.load_reference(source)(tokens).logits) < 1e-6
