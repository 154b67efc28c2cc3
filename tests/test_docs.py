"""Runs every example in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
DOCSTRINGS = [
    test
    for module in pkgutil.walk_packages(jaxops.__path__, "jaxops.")
    for test in doctest.DocTestFinder().find(
        importlib.import_module(module.name),
        globs={"jax": jax, "jnp": jax.numpy, "np": np, "jaxops": jaxops},
    )
    if test.examples
]


def parameter(value, name, code):
    needs_flax = re.search("from flax|import equinox", code)
    return pytest.param(value, id=name, marks=[pytest.mark.flax] if needs_flax else [])


@pytest.mark.parametrize("page", [parameter(p, p, "".join(code)) for p, code in PAGES.items()])
def test_page(page):
    namespace = {}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("docstring", [parameter(t, t.name, t.docstring) for t in DOCSTRINGS])
def test_docstring(docstring):
    assert doctest.DocTestRunner().run(docstring).failed == 0


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: jaxops\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    assert set(listed) == set(jaxops.__all__)
