import pytest


def test_the_table_adds_up_and_only_hybrid_sharding_has_an_all_reduce(run_script):
    printed = run_script("estimate", CASES=[(8, "full"), (16, "hybrid")]).stdout
    table = [line.strip("| ").split(" | ") for line in printed.splitlines()]
    header, _, *rows = table
    assert {len(row) for row in table} == {len(header)}
    assert {row[1] for row in rows} == {"full", "hybrid"}
    for row in rows:
        *parts, step = (float(cell.removesuffix(" s")) for cell in row[header.index("Sampling") :])
        assert step > 0 and step == pytest.approx(sum(parts), abs=0.04)  # each cell is rounded to 0.01 s
        assert (row[header.index("All-reduce")] != "0 GB") == (row[1] == "hybrid")
    # For each of a GPU's 20 episodes, 4 bytes for a prompt's token and 13 for one of about 890 in its completion.
    received = [float(row[header.index("Episodes")].removesuffix(" MB")) for row in rows]
    assert received == pytest.approx([gpus * 20 * (4 * 3072 + 13 * 890) / 1e6 for gpus in (8, 16)], abs=0.8)
