"""The memory plan for people to read: as a run opens, is refused or runs out of memory, and in `minirl plan`."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import torch

from minirl.config import flatten, unused_settings
from minirl.planner import search
from minirl.planner.footprint import ITEMS, footprint
from minirl.planner.plan import Plan, Setup
from minirl.planner.remedies import remedies
from minirl.utils.console import table
from minirl.utils.memory import GIB, usage
from minirl.watchdog.progress import progress

_SMALL_SHARE = 0.25
_ITEM_WORDS = {
    "base": "the frozen base",
    "weights": "the fp32 weights that learn",
    "optimizer": "Adam's moments",
    "sampler": "the sampler's whole copy of the model",
    "kv_pool": "the KV cache",
}


def peak(setup: Setup, plan: Plan) -> str:
    """Say how much memory a rank is planned to need, and in which phase."""
    needs = footprint(setup, plan)
    return f"{needs.peak / GIB:.1f} GiB at the peak, in {needs.fullest}, of {setup.available_bytes / GIB:.1f} available"


def whether_it_fits(setup: Setup, plan: Plan) -> str:
    """Say whether the run fits, and if it does not, what would make it."""
    if search.fits(setup, plan):
        return f"It fits: {peak(setup, plan)}."
    gpu, host = search.shortfall(setup, plan)
    lines = ["It does not fit, even with the leanest settings that are left to choose."]
    if gpu:
        lines.append(f"Each rank is {gpu / GIB:.1f} GiB short: {peak(setup, plan)}.")
        lines.append(cause(setup, plan))
    if host:
        lines.append(f"Each node is {host * setup.machine.ranks_per_node / GIB:.1f} GiB short of host memory.")
    if changes := remedies(setup):
        lines += ["It would fit with any one of these:", *(f"  {change}" for change in changes)]
    elif setup.samples and (copy := setup.sampler_bytes(plan.torch_dtype.itemsize)) > setup.available_bytes:
        lines.append(f"The sampler needs the whole model, {copy / GIB:.1f} GiB, on each GPU. More GPUs cannot help.")
    else:
        lines.append("No one change is enough. Try several in `minirl plan`, or a smaller model.")
    return "\n".join(lines)


def cause(setup: Setup, plan: Plan) -> str:
    """Name what takes the most memory at the peak."""
    needs = footprint(setup, plan)
    largest = Counter(needs.phases[needs.fullest] | {"slack": 0, "buffers": 0}).most_common(2)
    words = [
        f"{_ITEM_WORDS.get(item, 'the ' + item.replace('_', ' '))}, {size / GIB:.1f} GiB" for item, size in largest
    ]
    return f"The most goes to {', and to '.join(words)}."


def decoding_at_once(setup: Setup, plan: Plan) -> int:
    """Return how many of a rank's sequences decode at once at full length. A group shares its prompt."""
    rollout, prompt = setup.config.rollout, setup.longest_row
    groups, rest = divmod(plan.kv_pool_tokens, prompt + rollout.group_size * rollout.max_new_tokens)
    in_the_cache = groups * rollout.group_size + max(rest - prompt, 0) // rollout.max_new_tokens
    return min(setup.episodes, plan.decode_batch, in_the_cache)


def decoding(setup: Setup, plan: Plan) -> str:
    return f"{decoding_at_once(setup, plan)} of a rank's {setup.episodes} sequences decode at once at full length"


def decoding_warnings(setup: Setup, plan: Plan) -> list[str]:
    """Warn if a step samples in many turns, each of which reads all the weights for every token."""
    widest = min(setup.episodes, search.MAX_DECODE_BATCH[setup.machine.device])
    if not setup.samples or decoding_at_once(setup, plan) >= _SMALL_SHARE * widest:
        return []
    config, limits = setup.config, ("system.decode_batch", "system.kv_pool_tokens")
    given = [name for name in limits if flatten(config)[name] != "auto"]
    remedy = "It takes more GPU memory, or a lower rollout.max_new_tokens"
    if given:
        remedy = f"Raise {' and '.join(given)}"
    elif config.rollout.weights != "int8" and not config.lora.is_on:
        remedy = "LoRA or an 8-bit sampler leaves more room for the KV cache: see lora.rank and rollout.weights"
    return [f"only {decoding(setup, plan)}, so sampling is slow if most are long. {remedy}."]


def context_warnings(setup: Setup) -> list[str]:
    """Return a warning for each model that may be given longer sequences than it was made for."""
    warnings = []
    for role, model_config in setup.model_configs.items():
        longest, context = setup.longest_for(role), model_config.max_position_embeddings
        if (role != "reference" or setup.config.model.reference) and longest > context:
            when = " with eval.max_new_tokens" if longest > setup.longest else ""
            warnings.append(f"episodes can reach {longest} tokens{when}, and the {role} was made for {context}.")
    return warnings


def refusal(setup: Setup, plan: Plan) -> str:
    table_and_remedies = f"{memory_table(setup, plan)}\n\n{whether_it_fits(setup, plan)}"
    return f"This run needs more memory than there is.\n\n{table_and_remedies}"


def out_of_memory(setup: Setup, plan: Plan, device: torch.device) -> str:
    """Set the plan beside what was in use when memory ran out."""
    actual = f"{usage(device)['peak_gib']:.1f} GiB at the most"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        actual += (
            f". Tensors now hold {torch.cuda.memory_allocated(device) / GIB:.1f} GiB, and NCCL, CUDA and other "
            f"processes {(total - free - torch.cuda.memory_reserved(device)) / GIB:.1f}"
        )
    return (
        f"\n{memory_table(setup, plan)}\n\nPlanned: {peak(setup, plan)}.\nActual: memory ran out in {progress.phase}, "
        f"with {actual}.\nA lower --system.memory-limit-gib makes a leaner plan."
    )


def memory_table(setup: Setup, plan: Plan) -> str:
    needs = footprint(setup, plan)
    per_node = setup.machine.ranks_per_node
    columns = list(needs.phases.values())
    rows = {item: [sizes.get(item, 0) for sizes in columns] for item in ITEMS}
    rows["total"] = [sum(sizes.values()) for sizes in columns]
    cells = [[item, *(f"{n / GIB:6.2f}" if n else "     -" for n in row)] for item, row in rows.items() if any(row)]
    host = ", ".join(f"{item} {size * per_node / GIB:.1f}" for item, size in needs.host.items() if size)
    settings = [[f"  {name}", value] for name, value in chosen(setup, plan).items()]
    in_evaluation = f", and {setup.longest_sampled} in evaluation" if setup.longest_sampled > setup.longest else ""
    return (
        f"GiB on each of {setup.machine.world_size} ranks, with sequences of {setup.longest} tokens{in_evaluation}\n"
        f"{table([['', *needs.phases], *cells])}\n\n"
        f"GiB on the host, for a node of {per_node}: {sum(needs.host.values()) * per_node / GIB:.1f} ({host})\n\n"
        f"system\n{table(settings)}"
    )


def chosen(setup: Setup, plan: Plan) -> dict[str, Any]:
    """Return the planned `system` settings that have an effect on the run."""
    unused = unused_settings(setup.config)
    return {name: value for name, value in asdict(plan).items() if f"system.{name}" not in unused}
