"""Tiny models, recipes and runs, built on the fly. transformers writes the models, and is their reference."""

import functools
import inspect
import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from minirl.checkpoint.files import Manifest
from minirl.checkpoint.state import read_state
from minirl.checkpoint.tensor_files import read_into
from minirl.data.dataset import Rows
from minirl.data.rows import Row
from minirl.model.architecture import Architecture
from minirl.model.lora import new_adapter_weight
from minirl.model.transformer import new_scalar_head, on_meta
from minirl.model.weights import Weights
from minirl.rl import State

ROOT = Path(__file__).parent.parent
SPECIALS = ["<s>", "<end>", "<unk>", "<think>", "</think>", "system", "user", "assistant"]
WORDS = SPECIALS + [f"w{number}" for number in range(len(SPECIALS), 40)]
END = 1
VOCABULARY = 48  # more rows than the tokenizer has words, as in Qwen
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
CALLS = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
TEMPLATE_WITH_CALLS = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
# Adam moves a weight by the same amount however small its gradient, and bf16 flips the sign of the smallest.
CHANGE_TOLERANCE = {"cpu": 1e-3, "cuda": 0.15}
QWEN3_MOE = {
    **{"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 16},
    **{"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": False},
}
QWEN3_5 = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32},
    **{
        "head_dim": 32,
        "rope_parameters": {"rope_theta": 90.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    },
}
REWARDS = """
def even(completion, completion_ids):
    return sum(token % 2 == 0 for token in completion_ids) / len(completion_ids)

def even_words(completion):
    return sum(word[-1] in "02468" for word in completion.split()[:4]) / 4

def by_row(completion, completion_ids, kind):
    return {"flat": 0.1, "none": None, "varied": even(completion, completion_ids)}[kind]
"""


def dtype_on(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def write_model(path, family="qwen2", dtype=torch.float32, spread=0.12, head="CausalLM", words=WORDS, **settings):
    """The weights are large enough for attention to be sharp, so that a wrong position or mask shows."""
    sizes = dict(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=104,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=0,
        eos_token_id=END,
        pad_token_id=END,
    )
    settings = sizes | settings
    if family == "gemma3":
        vision = dict(
            hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=8, patch_size=4
        )
        settings = dict(
            text_config=settings, vision_config=vision, mm_tokens_per_image=1, image_token_index=VOCABULARY - 1
        )
    if family in ("qwen3_5", "qwen3_5_moe"):
        vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=64, patch_size=2)
        tied = settings.get("tie_word_embeddings", False)
        settings = dict(text_config=settings, vision_config=vision, tie_word_embeddings=tied)
        head = head.replace("CausalLM", "ImageTextToText")
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        adds_one = "gemma" in family or ("qwen3_5" in family and "linear_attn" not in name)
        weight.data.normal_(float("norm" in name and not adds_one), spread, generator=generator)
        if name.endswith("A_log"):  # a state lasts for about 70 tokens. One that faded at once would hide a leak
            weight.data -= 4
        if name.endswith("conv1d.weight"):
            weight.data *= 4
        weight.data.copy_(weight.bfloat16())  # so that every dtype starts from the same values
    model.to(dtype).save_pretrained(path, **{"save_original_format": False} if "qwen3_5" in family else {})
    if family in ("qwen3_5", "qwen3_5_moe"):  # the hub's also predict further tokens, which transformers leaves out
        more = {"mtp.norm.weight": torch.ones(64), "mtp.layers.0.mlp.experts.down_proj": torch.ones(2, 3, 4)}
        save_file(load_file(path / "model.safetensors") | more, path / "model.safetensors", {"format": "pt"})

    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIALS[:5])
    tokens = dict(bos_token="<s>", eos_token="<end>", pad_token="<end>", unk_token="<unk>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, add_bos_token=True, **tokens)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return path


def write_reward_model(path, **settings):
    return write_model(path, "llama", head="SequenceClassification", **{"num_labels": 1, "hidden_size": 32} | settings)


@functools.cache
def tokenizer_of(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def model_config_of(folder):
    return Architecture.read(folder / "config.json")


def weights_of(folder):
    model_config = model_config_of(folder)
    weights = Weights(folder, model_config)
    return {name: weights.read(name) for name, _ in on_meta(model_config).named_parameters()}


def load(folder, device):
    model = on_meta(model_config_of(folder)).to(dtype_on(device)).to_empty(device=device)
    model.load_state_dict(weights_of(folder))
    return model


def load_reference(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)
    code = inspect.getmodule(model)
    if rule := getattr(code, "torch_chunk_gated_delta_rule", None):  # if fla is installed, it takes that even on a CPU
        code.torch_chunk_gated_delta_rule = inspect.unwrap(rule)
    return model


def our_name(name):
    """For a parameter of transformers' or PEFT's."""
    name = name.replace(".default.", ".").replace(".language_model.", ".").replace(".router.", ".gate.")
    name = (
        name.replace(".shared_mlp.", ".mlp.").replace(".block_sparse_moe.", ".mlp.").replace("linear_attn", "self_attn")
    )
    return f"{name}.weight" if name.endswith("_proj") else name


def add_peft_adapters(model, config):
    """Freeze a transformers model but for any scalar head, and give it PEFT's adapters with the run's first values."""
    import peft  # it takes seconds, and most processes have no use for it

    lora = config.lora
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets), model
    )
    saved = load_file(Path(lora.path, "adapter_model.safetensors")) if lora.path else None
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name or name.startswith("score."))
        if "lora_" in name and saved:
            weight.data.copy_(saved[f"base_model.model.{our_name(name)}"])
        elif "lora_" in name:
            weight.data.copy_(new_adapter_weight(our_name(name), weight.shape, config.run.seed))


def write_adapter(path, base, head="CausalLM", spread=0.1, **settings):
    """PEFT writes an adapter whose B's are not 0. Gives its model, with the adapter on."""
    import peft

    task, options = ("CAUSAL_LM", {}) if head == "CausalLM" else ("SEQ_CLS", {"num_labels": 1})
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(base, dtype=torch.float32, **options)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **settings))
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, spread, generator=generator)
    model.save_pretrained(path)
    return model.eval()


def reference_distributions(model, prompt_ids, completion_ids, temperature=1.0):
    """transformers' log-probabilities [completion, words], for one sequence alone."""
    logits = model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits[:, : len(WORDS)] / temperature).log_softmax(dim=-1)


def reference_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    distributions = reference_distributions(model, prompt_ids, completion_ids, temperature)
    return distributions[range(len(completion_ids)), completion_ids]


def error(ours, reference):
    """The norm of the difference, over the norm of the reference."""
    ours, reference = (torch.as_tensor(x).detach().double().cpu() for x in (ours, reference))
    assert ours.shape == reference.shape
    return ((ours - reference).norm() / reference.norm()).item()


def dithered(weight, name, dtype):
    """The rounding that docs/memory.md defines, by arithmetic on values and not on their bits."""
    if dtype == torch.float32:
        return weight.float()
    hashed = np.arange(weight.numel(), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        hashed = hashed * np.uint32(multiplier)
        hashed = hashed ^ (hashed.view(np.int32) >> 16).view(np.uint32)
    digits = {torch.bfloat16: 8, torch.float16: 11}[dtype]
    noise = hashed / 2 ** (24 - digits) % 1
    fraction, exponent = np.frexp(weight.detach().cpu().float().double().flatten().numpy())
    rounded = np.ldexp(np.copysign(np.floor(np.abs(fraction) * 2**digits + noise), fraction), exponent - digits)
    return torch.from_numpy(rounded).view(weight.shape).to(dtype)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_rows(*sources):
    return Rows([[[Row(row, f"line {n}") for n, row in enumerate(source, 1)]] for source in sources])


def write_byte_tokenizer(path, specials=("<s>", "<end>", "<unk>")):
    """One token for each byte, so that any text can be read back. The first two specials begin and end a text."""
    words = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(specials))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=words[0], eos_token=words[1], pad_token=words[1]
    )
    tokenizer.save_pretrained(path)
    return path


def write_recipe(path, model):
    generator = random.Random(0)

    def rows(count):
        for number in range(count):
            prompt = " ".join(generator.choices(WORDS[len(SPECIALS) :], k=generator.randint(1, 14)))
            yield {"prompt": prompt, "kind": ["varied", "flat", "varied", "none", "varied"][number % 5]}

    write_rows(path / "train.jsonl", rows(10))
    write_rows(path / "eval.jsonl", rows(2))
    write_supervised(path)
    (path / "reward.py").write_text(REWARDS)
    shutil.copy(ROOT / "tests/own_objectives.py", path / "own.py")
    (path / "tiny.toml").write_text(f"""
        model.path = "{model}"
        data = {{ train = "train.jsonl", eval = "eval.jsonl" }}
        rollout = {{ prompts_per_step = 4, group_size = 3, max_new_tokens = 20 }}
        reward = {{ functions = "reward.py:even", workers = 1 }}
        optim.lr = 1e-3
        run = {{ steps = 3, log_samples = 1000 }}
    """)
    return path / "tiny.toml"


def write_supervised(path):
    """Rows in which the assistant says only even words, and in which the chosen answer has more of them."""
    generator = random.Random(0)

    def text(words, most=9):
        return " ".join(generator.choices(words, k=generator.randint(1, most)))

    def conversation():
        turns = [("user", WORDS[8:]), ("assistant", WORDS[8:16:2])] * generator.randint(1, 3)
        return {"messages": [{"role": role, "content": text(words)} for role, words in turns]}

    def pair():
        start = text(WORDS[8:], 3)
        return {
            "prompt": text(WORDS[8:]),
            "chosen": f"{start} {text(WORDS[8::2])}",
            "rejected": f"{start} {text(WORDS[9::2])}",
        }

    for name, row in [("sft", conversation), ("reward_model", pair)]:
        write_rows(path / f"{name}.jsonl", [row() for _ in range(40)])
        write_rows(path / f"{name}-eval.jsonl", [row() for _ in range(10)])


def supervised(algorithm, here):
    """Flags over the tiny recipe."""
    rows = "reward_model" if algorithm == "dpo" else algorithm
    data = f"--data.train {here}/{rows}.jsonl --data.eval {here}/{rows}-eval.jsonl"
    return f"--algorithm {algorithm} {data} --data.tokens-per-step 150"


def partial_rollouts(checkpoint):
    """Those in a checkpoint, each as a dict of its fields."""
    episodes = read_state(checkpoint, manifest := Manifest.read(checkpoint), State(), None, manifest.reward_version)
    return [vars(episodes.partial_rollouts[row]) for row in range(len(episodes.partial_rollouts))]


class Run:
    def __init__(self, path):
        self.path = path
        self.metrics, self.samples = (
            [json.loads(line) for line in (path / name).read_text().splitlines()]
            for name in ("metrics.jsonl", "samples.jsonl")
        )
        self.steps = [line for line in self.metrics if line["step"]]

    def change_from(self, folder):
        """What training added to the weights, as one vector."""
        return _change(weights_of(folder), weights_of(self.path / "model"))

    def critic_change_from(self, folder):
        """The same for the critic, from the last checkpoint."""
        before = weights_of(folder)
        after = {name: torch.empty(w.shape) for name, w in before.items() if name.startswith("model.")}
        after["score.weight"] = torch.empty(1, model_config_of(folder).hidden_size)
        read_into({f"critic/weight/{name}": w for name, w in after.items()}, max(self.path.glob("checkpoints/*")))
        return _change(before, after)

    def assert_same(self, other, folder, exactly=False):
        """The same samples, and the same metrics and weights: to rounding, or to the bit."""
        rounded = () if exactly else ("logprobs", "reward", "rewards", "advantage")
        assert [_without(x, *rounded) for x in self.samples] == [_without(x, *rounded) for x in other.samples]
        for name in ("reward", "advantage"):
            assert [x[name] for x in self.samples] == pytest.approx([x[name] for x in other.samples], abs=1e-4)
        assert [x["rewards"] for x in self.samples] == [pytest.approx(x["rewards"], abs=1e-4) for x in other.samples]
        varying = [name for line in self.metrics for name in line if name.endswith(("seconds", "micro_batches"))]
        varying += "tokens_per_second", "tflops", "mfu", "decode_batch", "peak_gib", "allocator_retries"
        for line, expected in zip(self.metrics, other.metrics, strict=True):
            line, expected = _without(line, *varying), _without(expected, *varying)
            assert line == (expected if exactly else pytest.approx(expected, rel=1e-4, abs=1e-5))
        assert error(self.change_from(folder), other.change_from(folder)) <= (0 if exactly else 1e-3)

    def assert_follows(self, replayed, folder, device="cpu"):
        """Against the plain loop on transformers."""
        for line, expected in zip(self.steps, replayed.metrics, strict=True):
            if torch.device(device).type == "cpu":
                assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
            else:
                assert line["loss"] == pytest.approx(expected["loss"], abs=1e-2)
                assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=3e-2)
        assert error(self.change_from(folder), replayed.change) < CHANGE_TOLERANCE[torch.device(device).type]


def _change(before, after):
    before = {"score.weight": new_scalar_head(len(before["model.norm.weight"]), seed=0)} | before
    return torch.cat([(after[name].float() - before[name].float()).flatten() for name in sorted(after)])


def _without(record, *names):
    return {name: value for name, value in record.items() if name not in names}
