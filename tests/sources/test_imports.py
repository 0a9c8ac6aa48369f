"""Looking up graph.py's imports in the package around it."""

from pathlib import Path

import pytest

from gradcheck_harness.sources.files import GRAPH_PY
from gradcheck_harness.sources.imports import te_imports
from gradcheck_harness.sources.packages import source_files
from gradcheck_harness.sources.releases import KNOWN_RELEASES

MODULES = {
    "pytorch/__init__.py": "from .utils import helper",
    "pytorch/utils.py": "def helper():\n    global late\n    late = local = 1",
    "pytorch/lazy.py": "def __getattr__(name): ...",
    "pytorch/starred.py": "from .utils import *",
    "pytorch/unfinished.py": "def (",
    "pytorch/namespace/inner.py": "",
    "common/recipe/__init__.py": "try:\n    class Recipe: ...\nfinally:\n    pass",
}
PACKAGE = {f"transformer_engine/{path}": text.encode() for path, text in MODULES.items()}


@pytest.mark.parametrize(
    ("statement", "exists"),
    [
        ("from .utils import helper as renamed, late", [True, True]),
        ("from .utils import local, helpr", [False, False]),
        ("from .util import helper", [False]),
        ("from .utils import *", [True]),
        ("from .util import *", [False]),
        ("from . import helper, utils, namespace, lost", [True, True, True, False]),
        ("from .namespace import inner, outer", [True, False]),
        ("from ..common.recipe import Recipe", [True]),
        ("from transformer_engine.common.recipe import Recipes", [False]),
        ("import os, transformer_engine.pytorch.utils, transformer_engine.lost", [True, False]),
        ("def late():\n    from .utils import helpr", [False]),
        ("from .lazy import anything", [None]),
        ("from .starred import anything", [None]),
        ("from .unfinished import anything", [None]),
        ("from transformer_engine_torch import anything", [None]),
    ],
)
def test_an_import_is_broken_only_if_the_files_show_it(statement, exists):
    assert [each.exists for each in te_imports(statement.encode(), PACKAGE)] == exists
    assert {each.exists for each in te_imports(statement.encode(), {})} == {None}


@pytest.mark.parametrize("release", KNOWN_RELEASES)
def test_every_import_of_a_release_is_found(release):
    files = source_files(release, Path())
    assert {each.exists for each in te_imports(files[GRAPH_PY], files)} == {True}
