"""Does default.toml catch bugs that nobody has made yet? Each is an edit of a healthy graph.py."""

from dataclasses import replace

import pytest

from gradcheck_harness.process.pool import Pool

from ...helpers import edited, shipped

# The edit, and what picks the cases to try first; the rest follow, so this only saves time.
BUGS = {
    "random state not restored": ("gen.set_state(state)", "pass", lambda c: c.dropout),
    "keywords not copied": (
        "for i in range(len_user_args):",
        "for i in range(1):",
        lambda c: c.mask != "none",
    ),
    "keywords matched by position": (
        "[user_kwargs[key] for key in kwargs_keys]",
        "list(user_kwargs.values())",
        lambda c: "none" not in (c.mask, c.rotary),
    ),
    "second output's gradient dropped": (
        "zip(static_grad_outputs, grads):",
        "zip(static_grad_outputs[:1], grads):",
        lambda c: c.outputs == "pair",
    ),
    "gradients never cloned": (
        "grad_input.detach().clone()",
        "grad_input.detach()",
        lambda c: c.schedule == "shared",
    ),
    ".grad not restored": (
        "input_tensor.grad = original_grad",
        "pass",
        lambda c: c.grads == "preallocated",
    ),
    "input gradient freed a backward early": (
        "idx = previous_chunk_last_callable_bwd_idx",
        "idx = per_callable_bwd_idx",
        lambda c: c.reuse_buffers,
    ),
    "output gradient's buffer freed": (
        "per_callable_static_grad_outputs[per_callable_bwd_idx] = static_grad_outputs",
        "per_callable_static_grad_outputs[per_callable_bwd_idx] = "
        "make_weak_ref(static_grad_outputs)",
        lambda c: c.schedule != "shared",
    ),
    "input reused while in flight": (
        "len(fwd_sample_qs[m_chunk]), _num_layers_per_chunk[m_chunk]",
        "len(fwd_sample_qs[m_chunk]), 99",
        lambda c: c.reuse_buffers and c.mask == "per_chunk" and c.microbatches == 5,
    ),
    "uneven chunks taken for even": (
        "tuple(callables[_prefix_num_layers[m_chunk] + l_no].parameters())",
        "tuple(callables[min(m_chunk * _num_layers_per_chunk[0] + l_no, len(callables) - 1)]"
        ".parameters())",
        lambda c: len(c.layers) > 1,
    ),
    "weight gradient hooks not fired": (
        "module._trigger_wgrad_accumulation_and_reduce_hooks()",
        "pass",
        lambda c: c.delay_wgrad != "none",
    ),
    "weight gradient graph not replayed": (
        "bwd_dw_graph.replay()",
        "pass",
        lambda c: c.delay_wgrad != "none",
    ),
    "capture not announced": ("_IS_GRAPH_CAPTURING = True", "pass", lambda c: True),
    "capture never ends": ("    set_capture_end()", "    pass", lambda c: True),
    "tracker not registered": (
        "fwd_graph.register_generator_state(state)",
        "pass",
        lambda c: c.rng_tracker,
    ),
    "evaluation replays training": (
        "func.training == graph_training_state",
        "True",
        lambda c: c.evaluation == "eager",
    ),
    "warm-up hook dropped": ("post_warmup_hook()", "pass", lambda c: c.capture_hooks == "warmup"),
    "layer hooks swapped": (
        '"backward_hooks",\n                    callables',
        '"backward_pre_hooks",\n                    callables',
        lambda c: c.capture_hooks == "layers",
    ),
    "stream not waited for": (
        "torch.cuda.current_stream().wait_stream(cuda_graph_stream)",
        "pass",
        lambda c: c.replay_on == "stream",
    ),
    "event not waited for": (
        "torch.cuda.current_stream().wait_event(ctx.cuda_graph_event)",
        "pass",
        lambda c: c.replay_on == "event",
    ),
    "caller not waited for": (
        "    torch.cuda.synchronize()\n\n    # Get warmup",
        "    # Get warmup",
        lambda c: True,
    ),
    "second reset raises": ("if graph is not None:", "if True:", lambda c: c.recapture),
    "warm-up takes another layer's keywords": (
        "kwargs = sample_kwargs[func_idx]",
        "kwargs = sample_kwargs[-1]",
        lambda c: c.own_model,
    ),
    "buffers refused": ("b.requires_grad is False", "False", lambda c: c.own_model),
}

CAUSES = {
    "random state not restored": "output wrong values",
    "keywords not copied": "output wrong values",
    "keywords matched by position": "graphed RuntimeError",
    "second output's gradient dropped": "input_grad wrong values",
    "gradients never cloned": "param_grad overwritten",
    ".grad not restored": "param_grad overwritten",
    "input gradient freed a backward early": "input_grad overwritten",
    "output gradient's buffer freed": "graphed FreedMemory",
    "input reused while in flight": "input_grad wrong values",
    "uneven chunks taken for even": "graphed FreedMemory",
    "weight gradient hooks not fired": "state hooks",
    "weight gradient graph not replayed": "param_grad lost",
    "capture not announced": "graphed Refused",
    "capture never ends": "graphed Refused",
    "tracker not registered": "graphed Refused",
    "evaluation replays training": "output wrong values",
    "warm-up hook dropped": "output scaled",
    "layer hooks swapped": "state wrong values",
    "stream not waited for": "output wrong values",
    "event not waited for": "input_grad wrong values",
    "caller not waited for": "graphed Refused",
    "second reset raises": "graphed AttributeError",
    "warm-up takes another layer's keywords": "graphed RuntimeError",
    "buffers refused": "graphed RuntimeError",
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_default_config_catches(bug, tmp_path):
    old, new, promising = BUGS[bug]
    source = str(edited(tmp_path, old, new))
    cases = [replace(item.case, graph_source=source) for item in shipped("default")]
    cases.sort(key=lambda case: (not promising(case), case.cost))
    with Pool("cpu", jobs=1) as pool:
        pool.prepare(cases)
        first_bad = next((r for _, r in pool.run([c] for c in cases) if r.status != "pass"), None)
    assert first_bad is not None
    assert first_bad.cause == CAUSES[bug], first_bad.reason
