"""The order in which a job's parameters are blamed."""

from torch import nn

from gradcheck_harness.workloads.megatron.running.tensors import parameters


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
