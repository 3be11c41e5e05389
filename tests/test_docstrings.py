"""The examples in the docstrings run, and every public function and class has one."""

import doctest
import importlib
import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest

import gradcast

PACKAGE_DIRECTORY = Path(gradcast.__file__).parent
MODULES_WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE_DIRECTORY.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)
PUBLIC_NAMES = [
    *(f"gradcast:{name}" for name in gradcast.__all__ if name not in ("InputError", "Stopped")),
    "gradcast.evaluation.statistics:paired",
    "gradcast.export:to_onnx",
    "gradcast.export:write_onnx",
    "gradcast.paper:experiment",
    "gradcast.policies:Policy",
    "gradcast.policies:WindowPolicy",
    "gradcast.serve:create_app",
]


@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(importlib.import_module(module_name)):
        (tmp_path / docstring.name).mkdir()
        monkeypatch.chdir(tmp_path / docstring.name)
        runner.run(docstring)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_has_example(name):
    assert ">>> " in inspect.getdoc(resolve_name(name))
