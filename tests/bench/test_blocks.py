def test_the_blocks_are_timed(run_script):
    outcome = run_script("blocks", "tiny", DEVICE="cpu", REPEATS=1)
    [result] = outcome.lines
    assert result["tflops"] > 0 and outcome.exit is None
