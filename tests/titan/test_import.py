import importlib
import importlib.metadata
import sys

import pytest
import torch


@pytest.mark.parametrize(("titan", "version"), [("0.3.0", "2.16.0"), ("0.4.0", "2.14.1+cu130")])
def test_another_release_is_refused_by_name(monkeypatch, titan, version):
    monkeypatch.delitem(sys.modules, "flexattn_zoo.titan", raising=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: titan)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(ImportError, match=f"found torchtitan {titan} and torch {version[:6]}"):
        importlib.import_module("flexattn_zoo.titan")
