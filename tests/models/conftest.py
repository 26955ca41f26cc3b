import sys

import pytest


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """transformers copies a checkpoint's code to a folder, and imports it from there."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    forget()
    yield
    forget()
