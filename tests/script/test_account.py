"""What results.json keeps of a script's run."""

import pytest


def test_the_account_has_the_mesh_the_shards_and_both_sides_curves(script):
    answer = script("--device cpu --world 4 --steps 2 --one-rank-args '--tp 1' sharded.py --tp 2")
    account = answer.cell["account"]
    assert f"PASS: {account['summary']}" in answer.text
    assert all(account[part] in answer.text for part in ("parallelism", "oracle", "data"))
    assert "stood in for CUDA" in account["stand_ins"][0]
    assert account["mesh"] == [
        {"name": "dp", "groups": [[0, 2], [1, 3]]},
        {"name": "tp", "groups": [[0, 1], [2, 3]]},
    ]
    weights = {each["name"]: (each["layout"], each["shards"]) for each in account["weights"]}
    assert weights["0.weight"] == ("Shard(0) over dp", [0, 0, 1, 1])
    assert weights["1.down.weight"] == ("Shard(0) over dp, then Shard(1) over tp", [0, 1, 2, 3])
    assert [each["name"] for each in account["curves"]] == [
        "loss",
        "gradient norm",
        "learning rate",
    ]
    for curve in account["curves"]:
        assert len(curve["tested"]) == 2
        assert curve["tested"] == pytest.approx(curve["oracle"], rel=1e-5)


def test_the_curves_of_a_failure_go_on_past_it_and_show_the_fault(script):
    account = script("--steps 2 sharded.py --fault clip").cell["account"]
    norm = account["curves"][1]
    assert account["verdict"] == "FAIL"
    assert norm["oracle"] == pytest.approx([0.05, 0.05])  # to which the script clips by hand
    assert norm["tested"] == pytest.approx([0.05 * 2**0.5] * 2)  # each of two shards by itself
