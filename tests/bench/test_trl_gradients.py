import shutil


def test_our_gradients_equal_trls(trl_on_cpu, load_script, run_script, workloads):
    script = load_script("trl_gradients")
    settings = script.settings

    def with_the_workload_written(name, root, steps):
        shutil.copytree(workloads / name, root / name, dirs_exist_ok=True)
        return settings(name, root, steps)

    outcome = run_script("trl_gradients", settings=with_the_workload_written)
    rows = {name: figures for name, *figures in map(str.split, outcome.stdout.splitlines()[1:])}
    assert outcome.exit is None and list(rows) == [*script.IN_TRL, "sft"]
    assert all(float(first) < 1e-4 and float(second) < 1e-4 for first, second, _ in rows.values())
    assert rows["grpo"][-1] != "0%"  # the second update tests the clip
