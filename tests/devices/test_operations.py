"""The CPU engine against a GPU's verdicts on torch's own operation samples."""

import json
import random
import re
import sys

from scripts.operations import NO_VERDICT, STORED

from ..helpers import ROOT, run

SAMPLE = 8


def stored():
    return json.loads(STORED.read_text())["verdicts"]


def documented():
    page = (ROOT / "docs/engines.md").read_text(encoding="utf-8")
    return set(re.findall(r"`(\w+)`", re.search(r"They disagree on (.*?)\n\n", page, re.DOTALL)[1]))


def test_the_stored_verdicts_are_many_and_the_disagreements_few():
    assert sum(set(verdicts.split()) != {NO_VERDICT} for verdicts in stored().values()) >= 500
    assert 0 < len(documented() & set(stored())) <= 5


def test_a_seeded_sample_agrees_except_where_the_docs_say():
    refused = [name for name, verdicts in stored().items() if "error" in verdicts]
    others = [name for name in stored() if name not in refused]
    draw, known = random.Random(0), documented() & set(stored())
    names = {*draw.sample(refused, SAMPLE), *draw.sample(others, 2 * SAMPLE), *known}
    finished = run(sys.executable, "-m", "scripts.operations", "--device=cpu", *sorted(names))
    assert f" of {len(names)} operations disagree." in finished.out, finished
    assert set(re.findall(r"^(\w+): the GPU gave", finished.out, re.MULTILINE)) == known
