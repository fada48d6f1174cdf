"""The advice on flags, recipes and settings that do not go together."""

from tests.advice.cases import PLAN, each_change

CASES = [
    ("plan --run.seed 0", {}, "Give --model.path", ["--model.path model"]),
    ("preview --model.path model", {}, "Give --data.train", ["--data.train train.jsonl"]),
    (f"{PLAN} --run.steps 1 --run.epochs 1", {}, "Give one of them", [("--run.steps 1", ""), ("--run.epochs 1", "")]),
    (f"{PLAN} --reward.arguments -k", {}, "as --reward.arguments NAME=VALUE", [("-k", "k=1")]),
    (PLAN.replace("plan", "plan quickstart gsm8k"), {}, "Give one recipe", [(" gsm8k", "")]),
    (f"{PLAN} --rollout.group-sise 4", {}, "Did you mean rollout.group_size", [("sise", "size")]),
    (f"{PLAN} --gpu-memory 40", {}, "Did you mean --gpu-memory-gib", [("memory", "memory-gib")]),
    (PLAN.replace("plan", "plann"), {}, "Did you mean plan", [("plann", "plan")]),
    (PLAN.replace("plan", "plan quikstart"), {}, "Did you mean quickstart", [("quik", "quick")]),
    (f"{PLAN} --system.attention flash --system.dtype float32", {}, "Set it to auto", ["--system.attention auto"]),
    (f"{PLAN} --system.kv-pool-tokens 5", {}, "Raise it to 40, or set it to auto", ["--system.kv-pool-tokens 40"]),
    (f"{PLAN} --gpus 12 --system.sharding hybrid", {}, "Set it to full", ["--system.sharding full"]),
    *(
        (f"{PLAN} {flags}", {}, rule, changes)
        for flags, rule, *changes in [
            ("--rollout.group-size 1", "at least 2", "--rollout.group-size 2"),
            ("--rollout.group-size 15626", "limit for a step is 500,000", "--rollout.group-size 15625"),
            ("--optim.ppo-epochs 10001", "limit for a step is 10,000", "--optim.ppo-epochs 10000"),
            ("--rollout.temperature 1e-9", "0 for greedy, or at least 1e-6", "--rollout.temperature 1e-6"),
            ("--rollout.extra-groups 129", "rollout.max_staleness = 128", "--rollout.extra-groups 128"),
            ("--rollout.extra-rounds 1 --algorithm ppo --rollout.group-size 1", "0 unless", "--rollout.group-size 2"),
            ("--optim.mini-batches 33", "at most rollout.prompts_per_step = 32", "--optim.mini-batches 32"),
            ("--loss.kl-target 0.1", "0 unless loss.kl_coef", "--loss.kl-target 0", "--loss.kl-coef 0.1"),
            ("--loss.dual-clip 1", "0 for off, or above 1", "--loss.dual-clip 0", "--loss.dual-clip 3"),
            ("--algorithm distill", "the model to distil from", "--model.teacher model"),
            ("--algorithm ppo --critic.path reward_model", "unless", "--critic.path policy", "--reward.model {judge}"),
            ("--critic.value-clip 0", "A large one turns clipping off", "--critic.value-clip 1e9"),
            ("--data.eval a.csv --data.eval-fraction 0.1", "0 when data.eval is set", "--data.eval-fraction 0"),
            ("--data.train a.csv b.csv --data.weights 1", "one for each source", "--data.weights 1 2"),
            ("--data.columns query", "NAME=VALUE for each", ("query", "prompt=query")),
            ("--reward.functions math json --reward.weights 1", "one for each function", "--reward.weights 1 2"),
            ("--environment.tools t:f --environment.function t:f", "empty if", "--environment.tools"),
            ("--system.stall-seconds 1", "0 for off, or at least 3", "--system.stall-seconds 3"),
        ]
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)
