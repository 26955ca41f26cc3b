"""What the tests of the models and of their commands share."""

import dataclasses
import functools
import shutil
from pathlib import Path

import pytest

from mdm_kernels.cli import main
from mdm_kernels.models import MDM

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests" / "data" / "mdlm-tiny"


@functools.cache
def _stored():
    return MDM.from_pretrained(TINY)


def tiny_mdm(**changes):
    """The fixture's random weights. A new MDM would not do: its blocks start as the identity."""
    stored = _stored()
    model = MDM(dataclasses.replace(stored.config, **changes))
    model.load_state_dict(stored.state_dict())
    return model.eval()


def copy_of_tiny(tmp_path):
    return Path(shutil.copytree(TINY, tmp_path / "model"))


def needs_hub_model(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json", etag_timeout=5)
    except Exception as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")


def command(capsys, *words):
    """Run the command line in this process: (status, standard output, standard error)."""
    try:
        status = main([str(word) for word in words])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def refusal(capsys, *words):
    """The one line with which the command fails."""
    status, out, err = command(capsys, *words)
    assert (status, out) == (2, "")
    assert err.startswith("mdm-kernels: error: ")
    assert err.count("\n") == 1
    return err
