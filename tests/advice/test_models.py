"""The advice on a model's files, its chat template and its role."""

from tests import tiny
from tests.advice.cases import (
    CALL,
    PLAN,
    ROWS,
    SFT,
    SHORT,
    TEMPLATE,
    TOOL,
    TOOLS_TEMPLATE,
    TRAIN,
    chat,
    each_change,
    only,
    rows,
)

CASES = [
    (
        ROWS,
        rows(SHORT) | {TEMPLATE: None, "own.jinja": tiny.TEMPLATE},
        "Set data.template to a file with one, or to none",
        ["--data.template own.jinja", "--data.template none"],
    ),
    (
        ROWS,
        rows({"prompt": chat("customer")}) | {TEMPLATE: only("== 'user'")},
        "Use system, user",
        [rows({"prompt": chat("user")})],
    ),
    (
        SFT,
        rows({"messages": [*chat("user"), CALL]}) | {"own.jinja": TOOLS_TEMPLATE},
        "call of add. Give another template as data.template",
        ["--data.template own.jinja"],
    ),
    *(
        (
            f"{ROWS} --environment.tools t.py:f --environment.workers 1",
            rows(SHORT) | {"t.py": TOOL, TEMPLATE: template, "own.jinja": TOOLS_TEMPLATE},
            advice,
            ["--data.template own.jinja"],
        )
        for template, advice in [
            (tiny.TEMPLATE, "does not tell the model of f. Choose a model"),
            (TOOLS_TEMPLATE.replace("tool_call>", "call>"), "Mistral's. Give one that does as data.template"),
            (only("!= 'tool'"), "a tool's result. Choose a model"),
            (only("!= 'assistant'"), "earlier turns. Give another template as data.template"),
        ]
    ),
    (
        ROWS,
        rows(SHORT)
        | {f"model/{name}.json": {"eos_token_id": None} for name in ("config", "generation_config")}
        | {"model/tokenizer_config.json": {"eos_token": None}},
        "Set eos_token_id in generation_config.json",
        [{"model/generation_config.json": {"eos_token_id": tiny.END}}],
    ),
    (
        PLAN,
        {"model/config.json": {"model_type": "mistral", "sliding_window": 30}},
        "Lower rollout.max_new_tokens, data.max_prompt_tokens or data.max_tokens",
        ["--rollout.max-new-tokens 10", "--data.max-prompt-tokens 10", "--algorithm sft --data.max-tokens 30"],
    ),
    (f"{PLAN} --reward.model model", {}, "Give a sequence classifier", ["--reward.model {judge}"]),
    (
        f"{PLAN} --reward.model {{two_labels}}",
        {},
        "can serve in reward.functions",
        ["--reward.model '' --reward.functions reward.py:even"],
    ),
    (f"{TRAIN} --algorithm ppo --critic.path {{foreign}}", {}, "Set critic.path to policy", ["--critic.path policy"]),
    (f"{TRAIN} --algorithm distill --model.teacher {{foreign}}", {}, "same family", ["--model.teacher model"]),
    (f"{TRAIN} --loss.kl-coef 1 --model.reference {{foreign}}", {}, "same family", ["--model.reference model"]),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)
