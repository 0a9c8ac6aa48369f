"""Schedules, ids and grids."""

import json
import re
from itertools import combinations, islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_harness.core.catalog import all_axes
from gradcheck_harness.core.config import load_plan, read_flags
from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.core.grid import Grid, plan
from gradcheck_harness.core.ids import case_id, parse_id
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.process.balance import shard
from gradcheck_harness.workloads.stack import schedules
from gradcheck_harness.workloads.stack.hunt.draw import random_cases

from ..helpers import ROOT, shipped


def cases(config=None, **flags):
    return [item.case for item in load_plan(config, read_flags(flags))]


def test_schedules_equal_those_of_megatron_core():
    # Computed by megatron-core 0.21.0.
    recorded = json.loads((ROOT / "tests/data/megatron_orders.json").read_text())
    assert len(recorded) == 200
    for entry in recorded:
        order = entry.pop("order")
        assert list(make_case(entry).pass_order()) == order, entry


@given(
    st.integers(1, 4),
    st.integers(1, 9),
    st.sampled_from(["interleaved", "gpipe", "shared", "random"]),
    st.sampled_from(["none", "immediate", "late"]),
    st.integers(1, 5),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_every_generated_order_is_legal(chunks, microbatches, schedule, delay, size, group, seed):
    values = {"chunks": chunks, "microbatches": microbatches, "schedule": schedule, "seed": seed}
    values |= {"delay_wgrad": delay, "pp_size": size, "pp_rank": seed % size, "group_size": group}
    assert schedules.counts(make_case(values).pass_order()) == (chunks, microbatches)


def test_late_weight_gradients_wait_for_the_next_backward():
    assert schedules.with_weight_gradients((1, -1, 1, -1), True) == (1, -1, 1, -1.5, -1, -1.5)
    assert schedules.with_weight_gradients((1, -1, 1, -1), False) == (1, -1, -1.5, 1, -1, -1.5)


def test_a_random_order_follows_its_seed_for_good():
    assert schedules.random_order(2, 2, 0) == (1, 2, 1, 2, -2, -2, -1, -1)
    assert len({schedules.random_order(2, 4, seed) for seed in range(20)}) > 10


def test_ids_replay_and_suit_pytest_k():
    for case in islice(random_cases(0, {}), 300):
        assert parse_id(case_id(case)) == case
        assert re.fullmatch(r"[\w:+\-./]+", case_id(case))


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1))
def test_ids_hold_any_path(name):
    case = make_case({"graph_source": f"/x/a{name.replace('/', '_')}.py"})
    assert parse_id(case_id(case)) == case
    assert re.fullmatch(r"[\w:+\-./]+", case_id(case))
    assert "::" not in case_id(case)


def test_ids_never_change():
    [case] = cases(order="1,-1,-1.5", model="linear", graph_source="v2.18", reuse_buffers="yes")[:1]
    assert (
        case_id(case) == "c1-m1-l1-graph_source:2.18.0-order:F1B1W1-model:linear-reuse_buffers:true"
    )


def test_the_default_grid_has_27_cases():
    assert [(c.chunks, c.microbatches, *c.layers) for c in cases()] == list(
        product([1, 2, 3], [1, 2, 4], [1, 2, 3])
    )


def test_values_pair_only_where_they_fit():
    assert {c.chunks for c in cases(layers="2+1+3")} == {3}
    ranks = {(c.pp_size, c.pp_rank) for c in cases(pp_size="1,3", pp_rank="all")}
    assert ranks == {(1, 0), (3, 0), (3, 1), (3, 2)}


def test_an_axis_without_effect_makes_no_new_cases():
    assert cases(schedule="gpipe", pp_rank="all") == cases(schedule="gpipe")


def test_a_flag_may_suit_only_some_grids_of_a_config(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        '[[grid]]\nchunks = [1, 2]\n[[grid]]\nlayers = "1+2"\n[[grid]]\norder = [1, 2, -2, -1]'
    )
    assert {c.chunks for c in cases(config, chunks="1")} == {1}
    assert {c.layers for c in cases(config, layers="2")} == {(2,)}


@pytest.mark.parametrize("strength", [2, 3])
def test_coverage_meets_every_combination_that_the_product_does(strength):
    flags = {"schedule": "interleaved,shared,gpipe", "pp_rank": "0,1", "layers": "1,2"}
    flags |= {"model": "transformer,linear", "mask": "none,shared", "reuse_buffers": "0,1"}
    values = read_flags(flags | {"delay_wgrad": "none,late", "grads": "zeroed,main_grad"})

    def met(grid):
        runnable = [item.case for item in plan([grid]) if not item.case.why_refused()]
        return len(runnable), {
            combination
            for case in runnable
            for combination in combinations(
                [(n, getattr(case, n)) for n in values if case.is_affected_by(n)], strength
            )
        }

    (few, covered), (many, possible) = met(Grid(values, strength=strength)), met(Grid(values))
    assert covered == possible
    assert few < many / 2


def test_shipped_configs_have_the_promised_size_and_no_misuse():
    sizes = {}
    for path in (ROOT / "configs").glob("*.toml"):
        planned = shipped(path.stem)
        assert [case_id(p.case) for p in planned if p.case.why_refused()] == []
        sizes[path.stem] = sum(
            p.case.value("attention") != "flash"
            and p.case.value("recipe") not in ("mxfp8", "nvfp4")
            for p in planned
        )
    assert sizes["full"] >= 800
    assert [item.case for item in shipped("default")[:27]] == cases()


@pytest.mark.parametrize("count", [1, 3, 7])
def test_shards_split_a_grid_evenly(count):
    planned = load_plan(None, {"seed": [0, 1, 2, 3]})
    shards = [shard(planned, index, count) for index in range(1, count + 1)]
    assert sorted(item.position for part in shards for item in part) == list(range(108))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    costs = [sum(item.case.cost for item in part) for part in shards]
    assert max(costs) < 1.15 * min(costs)


@given(
    st.sampled_from(list(all_axes())), st.text(max_size=12) | st.from_regex(r"[0-9.,+FBW-]{1,5}\Z")
)
def test_any_text_gives_cases_or_a_usage_error(name, text):
    try:
        planned = plan([Grid(read_flags({name: text}))])
    except UsageError as error:
        assert str(error).endswith((".", "?"))  # noqa: PT017 - either outcome is right
    else:
        assert planned[0].case.pass_order()


def test_avoiding_a_combination_keeps_the_other_cases_and_every_other_pair(tmp_path):
    grid = "[[grid]]", "chunks = [1, 2, 3]", "microbatches = [2, 4, 6]", "layers = [1, 2, 3]"

    def of(*lines):
        (config := tmp_path / "c.toml").write_text("\n".join([*grid, "seed = [0, 1]", *lines]))
        return {(c.chunks, c.microbatches, c.layers, c.seed) for c in cases(config)}

    def pairs(rows):
        return {pair for row in rows for pair in combinations(enumerate(row), 2)}

    pairwise, avoid = 'coverage = "pairwise"', "avoid = { chunks = 2, seed = 1 }"
    before, after, allowed = of(pairwise), of(pairwise, avoid), of(avoid)
    assert before & allowed <= after <= allowed == of(avoid.replace("avoid", "exclude"))
    assert (pairs(after), before <= allowed) == (pairs(allowed), False)


def test_draws_are_seeded_legal_and_cover_every_value():
    cases = list(islice(random_cases(5, {}), 1500))
    assert (
        cases[:50] == list(islice(random_cases(5, {}), 50)) != list(islice(random_cases(6, {}), 50))
    )
    assert not any(case.why_refused() for case in cases)
    for name, axis in cases[0].axes().items():
        if name != "workload":
            drawn = {getattr(case, name) for case in cases}
            assert set(axis.kind.choices) - {"literal"} <= drawn, name
