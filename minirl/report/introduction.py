"""The lines with which a run opens: what it is about to do, and which settings will not do what one might think."""

from dataclasses import asdict

from minirl.algorithms import ALGORITHMS, defaults, model_settings, unused_settings
from minirl.config import Config, flatten
from minirl.data.examples import Examples
from minirl.data.prompts import Prompts
from minirl.engine.plan import Plan
from minirl.engine.ranks import Ranks


def introduction(
    config: Config,
    train: Prompts | Examples,
    held_out: Prompts | Examples,
    plan: Plan,
    ranks: Ranks,
    resumed_at: int | None,
    warnings: list[str],
) -> str:
    settings, usual, unused = flatten(config), flatten(defaults(config.algorithm)), unused_settings(config)
    changed = [name for name in settings if settings[name] != usual[name]]
    parts = {name for each in ALGORITHMS.values() for name in each} - {"optim.lr", *unused}
    departures = "".join(f", {name} = {settings[name]} and not {usual[name]}" for name in changed if name in parts)
    models = [
        f"{settings[setting]} as the {role.replace('_', ' ')}" for role, setting in model_settings(config).items()
    ]
    kind = "prompts" if isinstance(train, Prompts) else "examples"
    notes = [*train.notes, *(f"of those held out, {note}" for note in held_out.notes)]
    system = [f"{name} = {value}" for name, value in asdict(plan).items() if f"system.{name}" not in unused]
    lines = [
        f"method  {config.algorithm}{departures}",
        *(f"model   {model}" for model in models),
        "; ".join([f"data    {len(train.kept)} {kind}, and {len(held_out.kept)} held out", *notes]),
        f"ranks   {ranks.count} on {ranks.device.type}, computing in {str(ranks.dtype).removeprefix('torch.')}",
        f"system  {', '.join(system)}",
        f"run     {config.run.dir}" + ("" if resumed_at is None else f", resuming from step {resumed_at}"),
    ]
    if ignored := [name for name in changed if name in unused and not name.startswith("system.")]:
        warnings = [*warnings, f"these settings have no effect on this run: {', '.join(ignored)}."]
    return "\n".join([*lines, *(f"warning: {warning}" for warning in warnings)])
