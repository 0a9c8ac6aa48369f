"""Which of the watched lines have run."""

import runpy
import threading

import torch

from gradcheck_harness.record.lines import LineWatch
from gradcheck_harness.sources.statements import LOADED, statements

CODE = """LIMIT = 2

def called(x):
    if x.sum() > LIMIT:
        return x
    return x + 1

def in_a_thread():
    return 0

def never(a=1):
    return a
"""


def test_statements_count_as_run_in_any_thread_and_again_in_the_next_watch(tmp_path):
    (file := tmp_path / "code.py").write_text(CODE)
    (link := tmp_path / "link.py").symlink_to(file)
    found = list(statements(CODE.encode()))
    wanted = {str(file): {line for statement in found for line in statement.witnesses}}
    with LineWatch(wanted, seen := set()).watching():
        names = runpy.run_path(str(link))
        names["called"](torch.zeros(1))
        (thread := threading.Thread(target=names["in_a_thread"])).start()
        thread.join()
    ran = {line for _, line in seen}
    assert [s.lines[0] for s in found if ran.isdisjoint(s.witnesses)] == [5, 11, 12]
    with LineWatch(wanted, seen := set()).watching():
        names["called"](torch.zeros(1))
    assert {line for _, line in seen} == {LOADED, 4, 6}
