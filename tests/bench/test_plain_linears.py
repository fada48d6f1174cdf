from minirl.engine import direct_linear, sharded


def test_a_lone_rank_uses_no_direct_linear_where_an_ordinary_run_does(run_script, train, recipe, tmp_path, monkeypatch):
    used, forward = [], direct_linear.DirectLinear.forward
    monkeypatch.setattr(sharded, "compiles_on", lambda device: True)  # as on a GPU
    monkeypatch.setattr(direct_linear.DirectLinear, "forward", lambda *both: used.append(True) or forward(*both))
    assert run_script("plain_linears", recipe, "--run.steps=1", f"--run.dir={tmp_path / 'plain'}").exit is None
    assert (tmp_path / "plain/metrics.jsonl").exists()
    assert not used
    train("--run.steps=1")
    assert used
