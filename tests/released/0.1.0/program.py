"""Uses every name in `minirl.__all__` of release 0.1.0. Run it in a copy of this folder."""

import dataclasses
import math
import os
import signal
from pathlib import Path

import torch

import minirl

# A run, a mistake and a stop.
config = minirl.configure(recipe="grpo.toml", settings={"run.dir": "runs/api", "run.steps": 1, "optim.lr": 1e-5})
assert isinstance(config, minirl.Config) and config.optim.lr == 1e-5
assert minirl.Config().algorithm == "grpo" and dataclasses.is_dataclass(config.optim)
assert (minirl.train(config=config) / "model.safetensors").exists()

try:
    minirl.configure("grpo.toml", {"optim.learning_rate": 1e-5})
    raise AssertionError("A wrong setting was accepted.")
except minirl.UserError as error:
    assert "optim.learning_rate" in str(error)

Path("stop.py").write_text(
    "import os\n"
    "def stop(completion, trainer_state):\n"
    f"    if trainer_state.global_step == 1: os.kill({os.getpid()}, {signal.SIGTERM.value})\n"
    "    return len(completion)\n"
)
try:
    minirl.train(minirl.configure("ppo.toml", {"run.dir": "runs/stopped", "reward.functions": ["stop.py:stop"]}))
    raise AssertionError("The signal did not stop the run.")
except minirl.Stopped:
    assert list(Path("runs/stopped/checkpoints").glob("step-*"))

# The parts alone.
config = minirl.configure("grpo.toml", {"loss.kl_coef": 0})
sampler = minirl.Sampler(config, device="cpu")
model = minirl.Model(config.model.path, device="cpu", dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
assert "model.layers.0.self_attn.q_proj.weight" in dict(model.module.named_parameters())

for step in range(2):
    episodes = sampler.sample(["w8 w9", [{"role": "user", "content": "w10"}]], seed=step)
    assert [episode.group for episode in episodes] == [0, 0, 1, 1]
    for episode in episodes:
        assert isinstance(episode, minirl.Episode) and episode.finish in ("stop", "length")
        assert isinstance(episode.prompt_ids, list) and len(episode.completion_ids) == episode.length
    logprobs = torch.cat(model(episodes, temperature=1.0))
    assert torch.allclose(logprobs, torch.tensor([x for episode in episodes for x in episode.logprobs]), atol=1e-4)

    rewards = torch.tensor([-float(len(sampler.text(episode))) for episode in episodes]).view(2, 2)
    lengths = torch.tensor([episode.length for episode in episodes])
    advantages = minirl.z_score(rewards).flatten().repeat_interleave(lengths)
    losses, _ = minirl.clipped_surrogate(logprobs - logprobs.detach(), advantages.to(logprobs), 0.2, 0.2, dual=0)
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    sampler.load(model)


# The maths, against values worked out by hand.
def assert_close(found, expected):
    assert torch.allclose(found, torch.tensor(expected), atol=1e-3), found


rewards = torch.tensor([0.0, 1.0, 2.0])
assert_close(minirl.group_mean(rewards), [-1.0, 0.0, 1.0])
assert_close(minirl.z_score(2 * rewards), [-1.0, 0.0, 1.0])
assert_close(minirl.leave_one_out(rewards), [-1.5, 0.0, 1.5])
assert_close(minirl.gae(rewards=rewards[None], values=torch.zeros(1, 3), gamma=0.5, gae_lambda=1.0), [[1.0, 2.0, 2.0]])
assert_close(minirl.kl_estimate(logprobs=torch.zeros(1), reference_logprobs=torch.ones(1)), [math.e - 2])
losses, clipped = minirl.clipped_surrogate(
    log_ratio=torch.tensor([0.0, 1.0]), advantages=torch.ones(2), low=0.2, high=0.3, dual=0
)
assert_close(losses, [-1.0, -1.3])
assert clipped.tolist() == [False, True]
