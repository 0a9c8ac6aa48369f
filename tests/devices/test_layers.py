"""Layers as people write them get the same, right verdict from both engines."""

from functools import cache

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gradcheck_harness.core.workload import make_case

from ..data import kinds, samples
from ..helpers import unconfirmed

HEALTHY = """
    complex_rotary one_hot lstm resized_out guarded_assert lazy_buffer scratch_buffer fp8_buffer
    complex_parameter all_frozen device_random inner_checkpoint
    fill_by_row_mask looked_up clamped_by_tensor spaced fill_slice fill_by_mask copy_by_index
    repeat_with_size repeat_by_number where_scalar full_on_device sampled bounded_histogram
    membership asserted_on_device permuted host_item host_arithmetic custom_op
    checkpoint_with_random_state negated_view gru resized sparse_gradient sparse_buffer last_mean
    unwritten_workspace lazy_attribute restored_batch_norm TrainableKeyword
"""
WAITING = """
    host_constant list_index assign_by_mask inverse cumulative_product item_in_custom_op
    scalar_to_device new_tensor moved_range from_numpy moved_attribute host_index to_host
    synchronised add_by_mask index_by_number trainable_fill range_to_tensor where_host_scalar
    device_fill_by_mask masked_fill_by_tensor device_slice_bound
    repeat_by_tensor drawn_normal distribution counted histogram one_hot_of_unknown_width
    list_in_backward constant_in_backward
"""


def copies_a_number_from_the_host():
    """Return whether this torch makes a host tensor of the number in `z[0] = 1.0`."""
    code = make_fx(lambda tensor: tensor.__setitem__(0, 1.0))(torch.zeros(2)).code
    return "lift_fresh" in code


# Newer releases pass that number to a kernel by value, which a graph can capture.
if copies_a_number_from_the_host():
    WAITING += "fill_element fill_by_index"
else:
    HEALTHY += "fill_element fill_by_index"
# Words of the reason.
WRONG = {
    "capture_branch": "output.mb1",
    "host_random": "output.mb1",
    "numpy_random": "frozen at capture",
    "random_in_custom_op": "output.mb1",
    "reseeded": "output.mb1",
    "gradient_hook": "scaled by a constant factor of 0.5",
    "batch_norm": "restore it in `after_capture`",
    "host_counter": "calls@start",
    "counter_attribute": "load@start",
    "counter_in_dict": "stats['a'][0]@start",
    "counter_in_object": "stats.load@start",
    "counter_in_frozen_parameter": "load@start",
    "growing_list": "history[0]",
}
RISKY = {
    "rare_layer_drop": "draws random numbers on the host from `random`",
    "rare_numpy_drop": "draws random numbers on the host from numpy",
    "rare_host_drop": "draws random numbers on the host from torch",
    "late_branch": "changes self.calls in Python",
}
UNREGISTERED = ["unregistered_weight", "module_in_list", "weight_in_closure"]
NAMES = [*HEALTHY.split(), *WAITING.split(), *WRONG, *RISKY, *UNREGISTERED]


@cache
def results(device):
    def case(name):
        sizes = {"chunks": 1, "microbatches": 2, "hidden_size": 32, "seq_len": 8, "dtype": "fp32"}
        module, layers = ("samples", 2) if hasattr(samples, name) else ("kinds", 1)
        return make_case(sizes | {"model": f"tests.data.{module}:{name}", "layers": (layers,)})

    return dict(zip(NAMES, unconfirmed(list(map(case, NAMES)), device), strict=True))


def test_every_layer_has_a_verdict():
    layers = {
        name
        for module in (samples, kinds)
        for name, value in vars(module).items()
        if isinstance(value, type) and not name.startswith("_")
    }
    assert layers | {"weight_in_closure"} == set(NAMES)


@pytest.mark.parametrize("name", HEALTHY.split())
def test_a_healthy_layer_passes_without_a_warning(name, device):
    result = results(device)[name]
    assert result.status == "pass", result.reason
    assert "only at capture" not in result.reason


@pytest.mark.parametrize("name", WAITING.split())
def test_a_wait_for_the_device_is_an_error(name, device):
    result = results(device)[name]
    assert (result.status, result.cause) == ("error", "host read"), result.reason


@pytest.mark.parametrize("name", WRONG)
def test_what_capture_gets_wrong_fails(name, device):
    result = results(device)[name]
    assert (result.status, WRONG[name] in result.reason) == ("fail", True), result.reason


@pytest.mark.parametrize("name", RISKY)
def test_a_risk_that_a_short_run_cannot_show_is_noted(name, device):
    result = results(device)[name]
    assert (result.status, RISKY[name] in result.reason) == ("pass", True), result.reason


@pytest.mark.parametrize("name", UNREGISTERED)
def test_a_weight_that_is_no_parameter_never_passes(name, device):
    result = results(device)[name]
    # Warm-up leaves it a gradient, which the graph adds to after the loop has freed it.
    freed = "has since been freed" if device == "cpu" else "(never produced)"
    words = "Register it as a parameter" if name == "weight_in_closure" else freed
    assert (result.status in ("fail", "error"), words in result.reason) == (True, True), result


def test_a_keyword_that_needs_a_gradient_is_compared(device):
    tensors = results(device)["TrainableKeyword"].tensors
    assert [t.kind for t in tensors if "gain" in t.name] == ["input_grad"] * 2
