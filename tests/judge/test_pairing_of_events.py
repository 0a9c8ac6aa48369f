"""Events are paired with their true counterparts, whatever else only one run executes."""

from gradcheck_harness.core.origin import SourceLine
from gradcheck_harness.judge.origin.evidence import Examiner
from gradcheck_harness.record.probes.events import Operand, ProbeEvent, Trace


def operation(given, result, line=1, phase="backward", graph=0, name="sum"):
    operands = [(Operand("self", "float32", (4,), (1,), range(0), 0, n),) for n in (given, result)]
    site = (SourceLine(f"train.py:{line}"),)
    return ProbeEvent("operation", name, phase, "", 0, site, *operands, step=1, graph=graph)


def different(eager, graphed):
    examiner = Examiner(Trace(eager), Trace(graphed, has_own_warm_up=True), ())
    pairs = examiner.pairing.of_eager
    return [(index, pairs[index]) for index in range(len(eager)) if examiner.is_different(index)]


def test_a_warm_up_on_the_same_batch_does_not_hide_a_wrong_replay():
    right = operation(1, 2)
    assert different([right], [right, operation(1, 3, graph=1)]) == [(0, 1)]


def test_work_after_a_replay_is_no_warm_up_although_the_graph_has_the_same_line():
    hook, first, second = operation(7, 8, line=2), operation(1, 2), operation(3, 4)
    replayed = [first._replace(graph=1), hook._replace(graph=1)]
    later = operation(5, 6, graph=1)
    assert different([first, hook, second], [*replayed, hook, second, later]) == []


def test_an_equal_result_of_another_pass_does_not_hide_a_wrong_one():
    eager = [operation(1, 2, phase="forward"), operation(2, 4, line=2)]
    graphed = [operation(1, 1, phase="forward", graph=1), operation(1, 2, line=2, graph=1)]
    assert different(eager, graphed) == [(0, 0), (1, 1)]


def test_a_graph_of_part_of_a_module_is_paired_with_the_modules_forward_pass():
    eager = [operation(1, 2, phase="forward"), operation(3, 4, phase="forward")]
    graphed = [operation(1, 2, phase="", graph=1), operation(3, 4, phase="forward")]
    assert different(eager, [*graphed, operation(5, 6, phase="forward")]) == []
