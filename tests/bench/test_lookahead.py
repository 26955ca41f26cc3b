import pytest
import torch

import mdm_kernels as mk
from benchmarks import _lookahead_calls, _parts, lookahead


@pytest.mark.slow
def test_every_part_runs_and_counts_against_the_plain_run(tmp_path, capsys):
    lookahead.main(["--quick", "--out", str(tmp_path)])
    parts = _parts.load(tmp_path, "lookahead")
    assert list(parts) == list(lookahead.PARTS) and all(part["records"] for part in parts.values())
    counted = [record for record in _parts.records(parts) if "calls" in record]
    assert all(0 < record["calls"] <= record["plain_calls"] == record["length"] for record in counted)
    assert all(record["calls"] < record["plain_calls"] for record in _parts.records(parts, "embedded", "blocks"))
    hopeless = _parts.records(parts, "time_auto")[-1]
    assert hopeless["calls"] == hopeless["plain_calls"]
    alone, together, _ = _parts.records(parts, "time_ranks")
    assert alone["calls"] == together["calls"]
    assert "two ranks, k = 2" in capsys.readouterr().out


def test_only_the_first_changed_draw_is_put_down_to_rounding():
    def run(*tokens):
        return mk.Generation(torch.tensor([tokens]), torch.tensor([[3, 0, 2, 1]]), torch.zeros(1, 4), 4)

    assert _lookahead_calls.first_change(run(5, 6, 7, 8), run(5, 6, 7, 8)) is None
    assert _lookahead_calls.first_change(run(5, 6, 7, 8), run(0, 6, 0, 8)) == 2
