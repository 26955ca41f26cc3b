"""Copies of the Triton backend with a planted fault. A line that ends in `# fault: name` is a site for one."""

import importlib
import re
import sys
import uuid
from pathlib import Path

import mdm_kernels.backends

_PACKAGE = "mdm_kernels.backends._triton"


def mutant(folder, site, statement):
    """The backend's class, with `statement` in place of the site's line. Triton needs its kernels' source on disk."""
    name = f"mutant_{uuid.uuid4().hex}"
    (Path(folder) / name).mkdir()
    line = re.compile(rf"^( *).*  # fault: {site}$", re.MULTILINE)
    planted = 0
    for source in (Path(mdm_kernels.backends.__file__).parent / "_triton").glob("*.py"):
        text, count = line.subn(lambda found: found[1] + statement, source.read_text())
        planted += count
        (Path(folder) / name / source.name).write_text(text.replace(_PACKAGE, name))
    assert planted == 1, f"{planted} lines are marked {site!r}"
    sys.path.insert(0, str(folder))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name).Triton
    finally:
        sys.path.remove(str(folder))
