"""Every algorithm written the slow, obvious way on transformers: one sequence, and one token, at a time.

`replay` repeats an RL run from its `samples.jsonl`, and `replay_supervised` any other from its rows.
"""

import math
import re
import statistics
from collections import defaultdict
from types import SimpleNamespace

import torch
import transformers

from minirl import recipe
from minirl.model.transformer import new_scalar_head
from minirl.objectives.losses import split_groups
from tests import routing, tiny


def settings_of(run):
    """The run's settings, with the dtype that it computed in."""
    path = run.path / "config.toml"
    dtype = re.search(r'^dtype = .*"(\w+)"$', path.read_text(), re.MULTILINE)[1]
    return recipe.parse([str(path), "--system.dtype", dtype])


def finer(model, config):
    """A reference has to be more precise than the run that is held against it.

    Adam turns the rounding of a gradient near 0 into much of a step, which can put a replay in fp32 out by over 1e-3.
    """
    return model.double() if config.system.dtype == "float32" else model


class Learner:
    """As in mixed precision, Adam moves master weights, and the model has them rounded to the run's dtype."""

    def __init__(self, model, config, lr, warmup, steps):
        optim, self.dtype = config.optim, getattr(torch, config.system.dtype)
        self.model, self.limit = finer(model, config), optim.max_grad_norm
        model.get_input_embeddings().padding_idx = None  # transformers would not learn the end token's embedding
        self.start = {name: w.detach().clone() for name, w in model.named_parameters()}
        if config.lora.is_on:
            tiny.add_peft_adapters(model, config)
        self.master = {name: w.detach().clone() for name, w in model.named_parameters() if w.requires_grad}
        self.lora_scale = config.lora.alpha / (config.lora.rank or 1)
        groups = [{"params": [p], "weight_decay": optim.weight_decay * (p.ndim > 1)} for p in self.master.values()]
        self.adam = torch.optim.AdamW(groups, lr=lr, betas=optim.betas)
        warmup = math.ceil(warmup * steps if warmup < 1 else warmup)
        kind = {"constant": "constant_with_warmup"}.get(optim.schedule, optim.schedule)
        self.schedule = transformers.get_scheduler(kind, self.adam, warmup, steps)
        self.round()

    def round(self):
        rounded = {name: tiny.dithered(weight, tiny.our_name(name), self.dtype) for name, weight in self.master.items()}
        self.model.load_state_dict(rounded, strict=False)

    def update(self, loss):
        self.model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.limit).item()
        for name, weight in self.master.items():
            weight.grad = self.model.get_parameter(name).grad
        self.adam.step()
        self.round()
        return norm

    def end_step(self):
        [rate, *_] = self.schedule.get_last_lr()
        self.schedule.step()
        return rate

    def change(self):
        after = self.start | self.master
        for name in self.start:
            a, b = (self.master.get(name.replace(".weight", f".lora_{side}.default.weight")) for side in "AB")
            if a is not None and name.endswith("proj.weight"):
                after[name] = self.start[name] + self.lora_scale * b @ a
        return torch.cat([(after[name] - self.start[name]).flatten() for name in sorted(self.start, key=tiny.our_name)])


def load_scalar_model(folder):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, report = load(folder, num_labels=1, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        model.score.weight.data.copy_(new_scalar_head(model.config.hidden_size, seed=0))
    return model


def replay(run, folder, routes=None):
    """Gives `metrics` for each step, and the whole `change` in the policy's weights and the critic's.

    The policy follows any `routes` from `routing.sampled_routes`.
    """
    config = settings_of(run)
    loss, optim, solo = config.loss, config.optim, config.critic.solo_steps
    policy = Learner(tiny.load_reference(folder), config, optim.lr, optim.warmup_steps, config.run.steps - solo)
    frozen = [finer(tiny.load_reference(path), config) for path in (folder, config.model.teacher or folder)]
    if config.lora.path:
        tiny.add_peft_adapters(frozen[0], config)
    critic_folder = {"policy": folder, "reward_model": config.reward.model}.get(config.critic.path, config.critic.path)
    critic = None
    if loss.advantage == "gae":
        critic = load_scalar_model(critic_folder)
        critic = Learner(critic, config, config.critic.lr, config.critic.warmup_steps, config.run.steps)

    def logprobs(model, e):
        given = routes[e.step, *e.prompt_ids, *e.completion_ids] if routes and model is policy.model else None
        with routing.following(model, given):
            ids = e.prompt_ids, e.completion_ids
            distributions = tiny.reference_distributions(model, *ids, config.rollout.temperature)
        return distributions[range(e.length), e.completion_ids], -(distributions.exp() * distributions).sum(dim=-1)

    def values(e):
        hidden = critic.model.model(torch.tensor([e.prompt_ids + e.completion_ids])).last_hidden_state
        return critic.model.score(hidden)[0, len(e.prompt_ids) - 1 : -1, 0]

    lines, kl_coef = [], loss.kl_coef
    for step in range(1, config.run.steps + 1):
        everything = [SimpleNamespace(**s, length=len(s["logprobs"])) for s in run.samples if s["step"] == step]
        episodes = [e for e in everything if e.reward is not None or loss.advantage == "teacher"]
        with torch.no_grad():
            for e in episodes:
                e.old, e.values = (
                    logprobs(policy.model, e)[0].tolist(),
                    values(e).tolist() if critic else [0] * e.length,
                )
                e.reference, e.teacher = (logprobs(model, e)[0].tolist() for model in frozen)
        line, logged = set_advantages(episodes, config, kl_coef), defaultdict(list)
        for groups in split_groups(list(dict.fromkeys(e.group for e in everything)), optim, config.run.seed, step):
            batch = [e for e in episodes if e.group in groups and (loss.truncated == "keep" or e.finish == "stop")]
            if step > solo:
                total, terms = policy_loss(batch, [logprobs(policy.model, e) for e in batch], config, kl_coef)
                for name, value in (terms | {"loss": total.item(), "grad_norm": policy.update(total)}).items():
                    logged[name].append(value)
            if loss.advantage == "gae":
                total = value_loss(batch, map(values, batch), config.critic.value_clip)
                logged["value_loss"].append(total.item())
                logged["critic_grad_norm"].append(critic.update(total))
        line |= {name: statistics.mean(each) for name, each in logged.items()} | {"kl_coef": kl_coef}
        if step > solo:
            line["lr"] = policy.end_step()
        if loss.advantage == "gae":
            line["critic_lr"] = critic.end_step()
        if loss.kl_target:
            kl_coef *= 1 + max(-0.2, min(line["kl"] / loss.kl_target - 1, 0.2)) * len(everything) / loss.kl_horizon
        lines.append(line)
    return SimpleNamespace(metrics=lines, change=policy.change(), critic_change=critic and critic.change())


def whitened(numbers):
    mean, variance = statistics.mean(numbers), statistics.variance(numbers)
    return lambda number: (number - mean) / math.sqrt(variance + 1e-8)


def set_advantages(episodes, config, kl_coef):
    loss, limit, metrics = config.loss, config.rollout.max_new_tokens, {}
    for e in episodes:
        overlong = max(0, (len(e.completion_ids) - 0.8 * limit) / (0.2 * limit))
        e.score = (e.reward or 0) - config.reward.overlong_penalty * overlong
        e.score -= config.reward.truncation_penalty * (e.finish == "length")
        e.own = e.old if config.rollout.weights == "int8" else e.logprobs
        e.kl = [own - reference for own, reference in zip(e.own, e.reference, strict=True)]
    scored = [(e.group, e.score) for e in episodes if not hasattr(e, "failures")]
    for e in episodes:
        if hasattr(e, "failures"):
            e.score = min([e.score, *(score for _, score in scored)])
            e.score -= all(score == e.score for group, score in scored if group == e.group)
    scale = whitened([e.score for e in episodes]) if config.reward.whiten else float
    for e in episodes:
        e.penalties = [kl_coef * kl * (loss.kl_in == "reward") for kl in e.kl]
        e.rewards = [-penalty for penalty in e.penalties]
        e.rewards[-1] += scale(e.score)
    if kl_coef and loss.kl_in == "reward":
        metrics["kl"] = statistics.mean(kl for e in episodes for kl in e.kl)

    for e in episodes:
        e.advantages = [_advantage(e, t, episodes, loss) for t in range(e.length)]
        e.returns = [advantage + value for advantage, value in zip(e.advantages, e.values, strict=True)]
    if loss.advantage == "gae":
        left, returns = ([x for e in episodes for x in getattr(e, name)] for name in ("advantages", "returns"))
        metrics["explained_variance"] = 1 - statistics.variance(left) / statistics.variance(returns)
    if loss.advantage in ("gae", "whitened_return"):
        scale = whitened([advantage for e in episodes for advantage in e.advantages])
        for e in episodes:
            e.advantages = list(map(scale, e.advantages))
    return metrics


def _advantage(e, t, episodes, loss):
    if loss.advantage == "teacher":
        return e.teacher[t] - e.own[t] - e.penalties[t]
    if loss.advantage == "whitened_return":
        return sum(loss.gamma ** (u - t) * e.rewards[u] for u in range(t, e.length))
    if loss.advantage == "gae":
        values = [*e.values, 0]
        surprises = [e.rewards[u] + loss.gamma * values[u + 1] - values[u] for u in range(t, e.length)]
        return sum((loss.gamma * loss.gae_lambda) ** later * surprise for later, surprise in enumerate(surprises))
    own, others = sum(e.rewards), [sum(o.rewards) for o in episodes if o.group == e.group and o is not e]
    if set(others) <= {own}:
        return 0.0
    if loss.advantage == "leave_one_out":
        return own - statistics.mean(others)
    spread = statistics.stdev([own, *others]) + 1e-4 if loss.advantage == "z_score" else 1
    return (own - statistics.mean([own, *others])) / spread


def policy_loss(episodes, outputs, config, kl_coef):
    """`outputs` has each episode's log-probabilities and entropies."""
    loss, by_episode, terms = config.loss, [], defaultdict(list)
    for e, (logprobs, entropies) in zip(episodes, outputs, strict=True):
        by_episode.append([])
        for t, advantage in enumerate(e.advantages):
            ratio = token_ratio = (logprobs[t] - e.old[t]).exp()
            if loss.surrogate == "sequence_clip":
                ratio = (logprobs - logprobs.new_tensor(e.old)).mean().exp()
            if loss.surrogate == "capped_weight":
                clipped = ratio > loss.weight_cap
                term = -min(ratio.item(), loss.weight_cap) * advantage * logprobs[t]
            else:
                low, high = (
                    (0, 1 + loss.clip_high) if advantage > 0 else (1 - loss.clip_low, loss.dual_clip or math.inf)
                )
                clipped = advantage != 0 and not low <= ratio <= high
                term = -advantage * ratio.clamp(low, high)
            term = term * min(math.exp(e.old[t] - e.logprobs[t]), 2) - loss.entropy_coef * entropies[t]
            if kl_coef and loss.kl_in == "loss":
                difference = e.reference[t] - logprobs[t]
                kl = (difference.exp() - difference - 1).clamp(max=10)
                term = term + kl_coef * kl
                terms["kl"].append(kl.item())
            by_episode[-1].append(term)
            if terms["kl"] or loss.entropy_coef or any(any(o.advantages) for o in episodes if o.group == e.group):
                terms["clip_fraction"].append(float(clipped))
                terms["approx_kl"].append((token_ratio - 1 - token_ratio.log()).item())
    total = {
        "token": sum(map(sum, by_episode)) / sum(map(len, by_episode)),
        "sequence": sum(sum(tokens) / len(tokens) for tokens in by_episode) / len(by_episode),
        "constant": sum(map(sum, by_episode)) / (len(by_episode) * config.rollout.max_new_tokens),
    }[loss.average]
    return total, {name: statistics.mean(each) for name, each in terms.items() if each}


def value_loss(episodes, values, clip):
    terms = [
        0.5 * max((value - target) ** 2, (value.clamp(old - clip, old + clip) - target) ** 2)
        for e, own in zip(episodes, values, strict=True)
        for value, old, target in zip(own, e.values, e.returns, strict=True)
    ]
    return sum(terms) / len(terms)


def replay_supervised(run, folder, rows_by_step, held_out):
    """Rows are in the forms that `tiny.write_supervised` writes."""
    config = settings_of(run)
    model = tiny.load_reference(folder) if config.algorithm == "sft" else load_scalar_model(folder)
    learner = Learner(model, config, config.optim.lr, config.optim.warmup_steps, config.run.steps)
    measure = likelihood if config.algorithm == "sft" else preference
    lines = []
    for rows in rows_by_step:
        terms = measure(model, folder, rows)
        lines.append({name: term.item() for name, term in terms.items()})
        lines[-1] |= {"grad_norm": learner.update(terms["loss"]), "lr": learner.end_step()}
    lines[-1] |= {f"eval_{name}": term.item() for name, term in measure(model, folder, held_out).items()}
    return SimpleNamespace(metrics=lines, change=learner.change())


def likelihood(model, folder, rows):
    total = count = 0
    for row in rows:
        ids, labels = [0], [-100]
        for message in row["messages"]:
            said = [*map(tiny.WORDS.index, message["content"].split()), tiny.END]
            ids += [tiny.WORDS.index(message["role"]), *said]
            labels += [-100, *(said if message["role"] == "assistant" else [-100] * len(said))]
        targets = len(labels) - labels.count(-100)
        total, count = total + targets * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss, count + targets
    return {"loss": total / count}


def score(model, folder, prompt, answer):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return model(**tiny.tokenizer_of(folder).apply_chat_template(messages, return_tensors="pt")).logits[0, 0]


def preference(model, folder, rows):
    margins = torch.stack(
        [
            score(model, folder, r["prompt"], r["chosen"]) - score(model, folder, r["prompt"], r["rejected"])
            for r in rows
        ]
    )
    return {"loss": -margins.sigmoid().log().mean(), "accuracy": ((margins > 0) + 0.5 * (margins == 0)).mean()}
