"""Looking up graph.py's imports in the package around it."""

from pathlib import Path

import pytest

from gradcheck_harness.sources.files import GRAPH_PY
from gradcheck_harness.sources.imports import te_imports
from gradcheck_harness.sources.packages import source_files
from gradcheck_harness.sources.releases import KNOWN_RELEASES

MODULES = {
    "pytorch/__init__.py": "from .utils import helper",
    "pytorch/utils.py": "def helper():\n    global late\n    late = local = 1  # No import * here.",
    "pytorch/lazy.py": "def __getattr__(name): ...",
    "pytorch/starred.py": "from .utils import *",
    "pytorch/unfinished.py": "def (",
    "pytorch/namespace/inner.py": "",
    "common/recipe/__init__.py": "try:\n    class Recipe: ...\nfinally:\n    pass",
}
PACKAGE = {f"transformer_engine/{path}": text.encode() for path, text in MODULES.items()}


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("from .utils import helper as renamed, late", [False, False]),
        ("from .utils import local, helpr", [True, True]),
        ("from .util import helper", [True]),
        ("from .utils import *", [False]),
        ("from .util import *", [True]),
        ("from . import helper, utils, namespace, lost", [False, False, False, True]),
        ("from .namespace import inner, outer", [False, True]),
        ("from ..common.recipe import Recipe", [False]),
        ("from transformer_engine.common.recipe import Recipes", [True]),
        ("import os, transformer_engine.pytorch.utils, transformer_engine.lost", [False, True]),
        ("def late():\n    from .utils import helpr", [True]),
        ("from .lazy import anything", [False]),
        ("from .starred import anything", [False]),
        ("from .unfinished import anything", [False]),
        ("from transformer_engine_torch import anything", [False]),
    ],
)
def test_an_import_is_broken_only_if_the_files_show_it(statement, missing):
    assert [each.is_missing for each in te_imports(statement.encode(), PACKAGE)] == missing
    assert {each.is_missing for each in te_imports(statement.encode(), {})} == {False}


@pytest.mark.parametrize("release", KNOWN_RELEASES)
def test_no_import_of_a_release_is_missing(release):
    files = source_files(release, Path())
    assert {each.is_missing for each in te_imports(files[GRAPH_PY], files)} == {False}
