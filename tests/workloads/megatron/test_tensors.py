"""Which of a job's tensors are recorded, and in which order."""

from types import SimpleNamespace

import torch
from torch import nn

from gradcheck_harness.workloads.megatron.running.order_of_sums import _with_own_backward
from gradcheck_harness.workloads.megatron.running.tensors import parameters, weights


def test_parameters_come_in_the_order_of_a_backward_with_the_prediction_layers_first():
    model = nn.Module()
    model.embedding, model.decoder, model.mtp = nn.Embedding(1, 1), nn.Module(), nn.Module()
    for block, count in (model.decoder, 11), (model.mtp, 2):
        block.layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(count))
    assert [name.removesuffix(".weight") for name in parameters([model])] == [
        *("mtp.layers.1", "mtp.layers.0"),
        *(f"decoder.layers.{number}" for number in range(10, -1, -1)),
        "embedding",
    ]


def test_only_this_ranks_shard_of_a_weight_is_compared_since_the_rest_is_gathered_later():
    model = nn.Linear(4, 1)
    shard = model.weight.detach().view(-1)[:2]
    inner = SimpleNamespace(param_groups=[{"params": [shard]}])
    optimizer = SimpleNamespace(optimizer=inner, model_param_group_index_map={model.weight: (0, 0)})
    found = weights(optimizer, parameters([model]))
    assert {name: own.tolist() for name, own in found.items()} == {"weight": shard.tolist()}


def test_under_fsdp_the_optimizers_parameters_count_whichever_the_model_holds():
    model, shard = nn.Linear(4, 1, bias=False), nn.Parameter(torch.ones(2))
    shard.orig_param = model.weight
    model.weight.untyped_storage().resize_(0)
    model.param_and_grad_buffer = SimpleNamespace(optimizer_named_parameters=[("w", shard)])
    assert weights(None, parameters([model]))["weight"].tolist() == [1, 1]


def test_each_use_of_a_tied_weight_is_accumulated_by_itself_and_the_embeddings_last():
    weight, arrived = nn.Parameter(torch.ones(1)), []

    def accumulate(_):
        arrived.append(weight.grad.item())
        weight.grad = None

    weight.register_post_accumulate_grad_hook(accumulate)
    (_with_own_backward(lambda: 2 * weight)().square() + 3 * weight).backward()
    assert arrived == [3, 8]
