import pytest

from benchmarks import _parts, likelihood


def test_both_estimators_aim_at_one_bound(tmp_path, capsys):
    likelihood.main(["--quick", "--only", "4", "12", "--out", str(tmp_path)])
    short, longer = _parts.records(_parts.load(tmp_path, "likelihood"))
    assert (short["elbo"]["passes"], short["elbo"]["error"]) == (15, 0)
    for record in (short, longer):
        assert record["llada"]["mean"] == pytest.approx(record["elbo"]["mean"], abs=4 * record["llada"]["error"])
    assert "so it needs" in capsys.readouterr().out
