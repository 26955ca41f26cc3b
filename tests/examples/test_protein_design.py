import re
import runpy

import pytest

from tests.models.samples import ROOT, needs_hub_model


@pytest.mark.network
def test_designs_keep_the_motif_and_the_allowed_residues_and_come_best_first(capsys):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "protein_design.py"))
    needs_hub_model(example["MODEL"])
    example["main"](count=3, draws=16)
    designs, bounds = zip(*(line.split()[:2] for line in capsys.readouterr().out.splitlines()), strict=True)
    free = "[ADEFGHIKLMNPQRSTVWY]"
    assert len(set(designs)) == 3
    assert all(re.fullmatch(f"M{free}{{3}}[AFILMV]{{4}}GPSGSGKST{free}{{15}}", design) for design in designs)
    nats = [float(bound) for bound in bounds]
    assert nats == sorted(nats, reverse=True)
    assert -96 < nats[0] < 0  # Uniform residues would get 32 log(1 / 20).
