import os
import signal
import time
from pathlib import Path

import torch
from torch import distributed, nn

from megatron.core.tensor_parallel import random

WIDTH = 8
STARTED_WITH = Path("/proc/self/environ").read_bytes().split(b"\0")  # as an import saw it


class Layer(nn.Module):
    def __init__(self, number, dropout):
        super().__init__()
        self.layer_number, self.dropout, self.graphs = number, dropout, []
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("expert_bias", torch.zeros(1))

    def forward(self, hidden):
        return hidden + nn.functional.dropout(self.linear(hidden).tanh(), self.dropout)


class FusedSGD(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.sub_(parameter.main_grad, alpha=group["lr"])


class Optimizer:
    def __init__(self, args, chunk):
        self.parameters = list(chunk.parameters())
        if args.optimizer_cuda_graph:  # Building one of torch's optimizers takes a second.
            self.optimizer = FusedSGD(self.parameters, {"lr": 0.01})
        self.args, self.steps, self.graph = args, 0, None

    def step(self):
        if not self.args.optimizer_cuda_graph:
            for parameter in self.parameters:
                parameter.data -= 0.01 * parameter.main_grad
            return
        if self.steps == self.args.cuda_graph_warmup_steps:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.optimizer.step()
            self.graph = graph
        self.graph.replay() if self.graph else self.optimizer.step()
        self.steps += 1
        if self.args.lr_decay_style != "constant":
            self.optimizer.param_groups[0]["lr"] /= 2


def build(args, rank):
    count = args.num_layers // args.pipeline_model_parallel_size
    stage, wrapper = nn.Module(), nn.Module()
    stage.decoder, wrapper.module = nn.Module(), stage
    stage.decoder.layers = nn.ModuleList(
        Layer(rank * count + index + 1, args.hidden_dropout) for index in range(count)
    )
    if rank == args.pipeline_model_parallel_size - 1:
        stage.decoder.final_layernorm = nn.LayerNorm(WIDTH)
    for parameter in stage.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(accumulate)
    return wrapper


def accumulate(parameter):
    parameter.main_grad += parameter.grad
    parameter.grad = None


def capture(args, layers):
    from transformer_engine.pytorch.graph import make_graphed_callables

    count = args.microbatches
    samples = [(torch.ones(2, WIDTH, requires_grad=True),) for _ in range(count * len(layers))]
    graphs = make_graphed_callables(
        tuple(layers),
        tuple(samples),
        allow_unused_input=True,
        _order=[1] * count + [-1] * count,
        _num_layers_per_chunk=[len(layers)],
        clone_param_grads_on_return=False,
    )
    for index, layer in enumerate(layers):
        layer.graphs = graphs[index :: len(layers)]
    if args.cuda_graph_impl == "local":  # whose warm-up draws, and does not put the stream back
        torch.rand(1)


def plant(args, layers):
    what, rank, run = os.environ.get("MEGATRON_TOY_FAULT", "::").split(":")
    if rank != os.environ["RANK"] or (run == "eager") != (args.cuda_graph_impl == "none"):
        return
    if what == "raise":
        raise ValueError("planted")
    if what == "memory":
        raise RuntimeError("CUDA error: out of memory")
    if what == "hang":
        time.sleep(600)
    if what == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "backward":
        layers[0].spoils = True
    if what == "buffer":
        layers[0].expert_bias += 1
    if what == "noise":
        layers[0].linear.bias.data += int.from_bytes(os.urandom(3), "big") / 2**26


def forward_step(args, given):
    return given.requires_grad_() * (1 + random.draw() if args.hidden_dropout else 1)


def train_step(forward_step_func, args, model, optimizer, iteration):
    layers, stage = model[0].module.decoder.layers, args.stage
    first, last = stage == 0, stage == args.pipeline_model_parallel_size - 1
    for parameter in optimizer.parameters:
        parameter.main_grad.zero_()
    if iteration == 3 and "MEGATRON_TOY_SHORT_PLAIN_JOB" in os.environ:
        if not args.recompute_granularity:
            raise SystemExit(0)
    elif iteration == 3:
        plant(args, layers)
    passes = []
    for microbatch in range(args.microbatches):
        given = torch.randn(2, WIDTH, generator=args.data)
        if not first:
            distributed.recv(given, args.rank - 1)
        hidden = forward_step_func(args, given)
        for layer in layers:
            if layer.graphs and args.fp32_residual_connection and args.cuda_graph_impl != "local":
                hidden = hidden.bfloat16().float()
            hidden = (layer.graphs[microbatch] if layer.graphs else layer)(hidden)
            if getattr(layer, "spoils", layer.graphs and b"NVTE_TOY=spoils" in STARTED_WITH):
                hidden.register_hook(lambda gradient: 2 * gradient)
        if last and not args.overlap_moe_expert_parallel_comm:
            hidden = model[0].module.decoder.final_layernorm(hidden) * args.signs
        elif last:
            assert not args.overlap_grad_reduce, "a bucket lacks a gradient"
            hidden = hidden * args.signs
        if not last:
            distributed.send(hidden.detach().clone(), args.rank + 1)
        passes.append((given, hidden))
        recomputes = args.cuda_graph_impl == "full_iteration" or not layers[0].graphs
        if args.recompute_granularity == "selective" and recomputes:
            random.draw()  # as a recomputed attention does, dropout or not
    loss = sum(hidden.detach().square().sum() for _, hidden in passes)
    for given, hidden in passes:
        gradient = hidden.detach().clone()
        if not last:
            distributed.recv(gradient, args.rank + 1)
        if args.recompute_granularity == "full" and args.hidden_dropout and random.GRAPH_SAFE:
            gradient *= 1 + random.draw()  # whose recomputation draws anew
        if args.recompute_granularity and "MEGATRON_TOY_WRONG_RECOMPUTATION" in os.environ:
            gradient *= 2
        hidden.backward(gradient)
        if not first:
            distributed.send(given.grad.clone(), args.rank - 1)
    optimizer.step()
    return {"lm loss": loss} if last else {}, 0


def evaluate(model):
    return {"lm loss": model[0].module.decoder.layers[0].linear.bias.sum()}, None, False


def save_checkpoint(iteration, model):
    raise AssertionError("a check must write no checkpoint")


def pretrain(args):
    distributed.init_process_group("gloo")
    args.rank, stages = distributed.get_rank(), args.pipeline_model_parallel_size
    args.stage, replicas = args.rank % stages, distributed.get_world_size() // stages
    args.microbatches = args.global_batch_size // args.micro_batch_size // replicas
    args.data = torch.Generator().manual_seed(args.rank)
    args.signs = torch.linspace(-1, 2, WIDTH)
    torch.manual_seed(args.rank)
    model = [build(args, args.stage)]
    optimizer = Optimizer(args, model[0])
    Path("stray-output.txt").touch()
    has_graphs = args.cuda_graph_impl != "none" and args.cuda_graph_modules != ["attn"]
    for iteration in range(args.train_iters):
        if has_graphs and iteration == args.cuda_graph_warmup_steps:
            capture(args, model[0].module.decoder.layers)
        train_step(forward_step, args, model, optimizer, iteration)
        if args.eval_iters and (iteration + 1) % args.eval_interval == 0:
            evaluate(model)
        if args.save and (iteration + 1) % args.save_interval == 0:
            save_checkpoint(iteration, model)
