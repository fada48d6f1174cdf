import pytest


def test_the_table_adds_up_and_only_hybrid_sharding_has_an_all_reduce(run_script):
    table = [line.strip("| ").split(" | ") for line in run_script("estimate").stdout.splitlines()]
    header, _, *rows = table
    assert {len(row) for row in table} == {len(header)}
    assert {row[1] for row in rows} == {"full", "hybrid"}
    for row in rows:
        *parts, step = (float(cell.removesuffix(" s")) for cell in row[header.index("Sampling") :])
        assert step > 0 and step == pytest.approx(sum(parts), abs=0.3)  # each cell is rounded to 0.1 s
        assert (row[header.index("All-reduce")] != "0 GB") == (row[1] == "hybrid")
