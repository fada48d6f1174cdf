def test_few_turns_and_many_have_the_same_tokens(run_script, workloads):
    flags = "--workload=tiny", f"--folder={workloads}", "--reward.workers=1", "--environment.workers=1"
    outcome = run_script("turns", *flags, TURNS=(2, 4), PROMPTS=1, SAMPLED=12, OBSERVED=18, MOST_RATIO=0)
    assert [(line["turns"], line["sampled"], line["observed"]) for line in outcome.lines] == [(2, 12, 18), (4, 12, 18)]
    assert outcome.exit.startswith("4 turns take")
