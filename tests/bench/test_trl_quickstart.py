from minirl import recipe as recipes


def test_both_trainers_are_timed_on_the_quickstart(trl_on_cpu, run_script, folder, monkeypatch):
    parse, smaller = recipes.parse, [f"--model.path={folder}", "--rollout.max-new-tokens=2"]
    monkeypatch.setattr(recipes, "parse", lambda words, *command: parse([*words, *smaller], *command))
    outcome = run_script("trl_quickstart", "--steps", 2, BAR=0)
    [result] = outcome.lines
    assert {name: len(seconds) for name, seconds in result["steps"].items()} == {"minirl": 2, "trl": 2}
    assert min(result["median_seconds"].values()) > 0
    assert "A step takes more than 0% of TRL's" in outcome.exit
