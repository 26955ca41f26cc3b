from benchmarks import _parts, caches


def test_the_cache_benchmark_compares_equal_work_and_counts_the_calls_that_stop_saves(tmp_path, capsys):
    caches.main(["--quick", "--out", str(tmp_path)])
    small, large, stop = _parts.records(_parts.load(tmp_path, "caches"))
    for record in (small, large):
        assert [run["model_calls"] for run in record["runs"].values()] == [32, 32]
    assert stop["runs"]["to the end"]["model_calls"] == 128
    assert stop["answer"] <= stop["runs"]["stop"]["model_calls"] <= 16
    assert "of the calls (target 87.5%, met)" in capsys.readouterr().out
