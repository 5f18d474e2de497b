"""The examples in docs/python.md."""

import re
from functools import partial
from pathlib import Path

import pytest

from mnistlm import api
from mnistlm.spec.arguments import build_settings

PAGE_PATH = Path(__file__).parents[2] / "docs" / "python.md"
TWO_EPOCHS = {"train.epochs": 2}


def test_examples_run_in_order(digits_npz_path, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("sklearn")
    # Shorten training: 2,000 digits in place of MNIST, and two epochs for every run.
    monkeypatch.setattr(api, "train", partial(api.train, data=digits_npz_path))
    monkeypatch.setattr(
        api, "build_settings", lambda *args, **kwargs: build_settings(*args, **kwargs) | TWO_EPOCHS
    )
    monkeypatch.chdir(tmp_path)
    page = PAGE_PATH.read_text("utf-8")
    examples = list(re.finditer(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    assert len(examples) == page.count("```python")
    namespace = {}
    for example in examples:
        padding = "\n" * page.count("\n", 0, example.start(1))  # aligns a traceback's line numbers
        exec(compile(padding + example[1], PAGE_PATH, "exec"), namespace)
    assert namespace["model"].evaluate(namespace["x"], namespace["y"]).error_rate < 0.3
    assert namespace["imported"].evaluate(namespace["x"], namespace["y"]).error_rate < 0.3
