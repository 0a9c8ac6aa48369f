"""Writing healthy scripts that capture by hand, in the many forms that people give them.

A script combines what is captured, how the capture is spelled, where it stands, and what else the
script does with the same names. Each defines `run(stage, ...)`, which replays one stage's graph.
"""

import random
from textwrap import dedent, indent

PRELUDE = """\
import contextlib, copy, random, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
def draw(): return torch.randn(5, 8, device=device)
class Begun:
    def __init__(self, graph): self.graph = graph
    def __enter__(self): self.graph.capture_begin(*POOL)
    def __exit__(self, *_): self.graph.capture_end()
side = torch.cuda.Stream()
"""
MODELS = [
    "nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)",
    "nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 8)",
    "nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8)",
]
OPTIMIZERS = [
    "SGD(model.parameters(), 0.05, momentum=0.9)",
    "AdamW(model.parameters(), 0.01, capturable=True)",
]
# For each spelling: the capture of `graph` around `{body}`, at the depth of `{body}`'s line.
SPELLINGS = {
    "with": "with torch.cuda.graph(graph, *POOL):\n    {body}",
    "with, among others": (
        "with torch.cuda.stream(side), torch.cuda.graph(graph, *POOL), torch.enable_grad():\n"
        "    {body}"
    ),
    "begin and end": "graph.capture_begin(*POOL)\n{body}\ngraph.capture_end()",
    "finally": "graph.capture_begin(*POOL)\ntry:\n    {body}\nfinally:\n    graph.capture_end()",
    "if": "if device:\n    graph.capture_begin(*POOL)\n{body}\nif device:\n    graph.capture_end()",
    "exit stack": (
        "with contextlib.ExitStack() as stack:\n"
        "    stack.enter_context(torch.cuda.graph(graph, *POOL))\n    {body}"
    ),
    "wrapper": "with Begun(graph):\n    {body}",
}
# For each place: the code that captures each of `stages`, and the block that it captures.
PLACES = {
    "module": (
        """
        graphs, outputs = [], []
        for index, (stage, static) in enumerate(stages):
            graph = torch.cuda.CUDAGraph()
            {capture}
            graphs.append(graph)
            outputs.append(out)
        def run(number):
            graphs[number].replay()
            return outputs[number]
        """,
        "out = stage(*static)",
    ),
    "module, appending": (
        """
        graphs, outputs = [], []
        for index in range(len(stages)):
            graphs.append(graph := torch.cuda.CUDAGraph())
            {capture}
        def run(number):
            graph, out = graphs[number], outputs[number]
            graph.replay()
            return out
        """,
        "outputs.append(stages[index][0](*stages[index][1]))",
    ),
    "returned function": (
        """
        def make(stage, x):
            graph = torch.cuda.CUDAGraph()
            {capture}
            return graph, x
        made = [make(*pair) for pair in stages]
        def run(number):
            graph, out = made[number]
            graph.replay()
            return out
        """,
        "x = stage(*x)",
    ),
    "closure": (
        """
        def make(stage, static):
            graph = torch.cuda.CUDAGraph()
            {capture}
            def replay():
                graph.replay()
                return result["out"]
            return replay
        made = [make(*pair) for pair in stages]
        def run(number): return made[number]()
        """,
        'result = {"out": [stage(*static) for _ in "1"][0]}',
    ),
    "method": (
        """
        class Base:
            def call(self, stage, static): return stage(*static)
        class Runner(Base):
            __slots__ = ("graph", "__out")
            def __init__(self, stage, static):
                self.graph = graph = torch.cuda.CUDAGraph()
                {capture}
            def __call__(self):
                self.graph.replay()
                return self.__out
        made = [Runner(*pair) for pair in stages]
        def run(number): return made[number]()
        """,
        "self.__out = super().call(stage, static)",
    ),
    "cache, filled on first use": (
        """
        class Cache:
            def __init__(self): self.entries = {{}}
            def __call__(self, number):
                if number not in self.entries:
                    self.stage, self.static = stages[number]
                    graph = torch.cuda.CUDAGraph()
                    {capture}
                    graph.replay()
                    self.entries[number] = graph, out
                    return out
                graph, out = self.entries[number]
                graph.replay()
                return out
        run = Cache()
        """,
        "out = self.stage(*self.static)",
    ),
}
FORWARD = "def forward(x): return (model(x) - x).square().mean()\n"
# For each part of the training: its `stages`, and the statements of one step with graphs.
PARTS = {
    "whole step": (
        """
        def work(x):
            optimizer.zero_grad()
            (loss := forward(x)).backward()
            optimizer.step()
            return loss.detach()
        stages = [(work, [inputs])]
        """,
        "loss = run(0)",
    ),
    "whole step, with gradients left to the graph": (
        """
        def work(x):
            (loss := forward(x)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss
        stages = [(work, [inputs])]
        """,
        "loss = run(0)",
    ),
    "forward and backward": (
        """
        def work(x):
            (loss := forward(x)).backward()
            return loss.detach()
        stages = [(work, [inputs])]
        """,
        "loss = run(0)\nnn.utils.clip_grad_norm_(model.parameters(), 0.5)\noptimizer.step()",
    ),
    "accumulation": (
        """
        def work(x):
            (loss := forward(x)).backward()
            return loss.detach()
        for parameter in model.parameters(): parameter.grad = torch.zeros_like(parameter)
        stages, KEEPS_GRADIENTS = [(work, [inputs])], True
        """,
        "run(0)\ninputs.copy_(draw())\nloss = run(0)\n"
        "optimizer.step()\noptimizer.zero_grad(set_to_none=False)",
    ),
    "optimizer": (
        """
        for parameter in model.parameters(): parameter.grad = torch.zeros_like(parameter)
        stages, KEEPS_GRADIENTS = [(optimizer.step, [])], True
        """,
        "optimizer.zero_grad(set_to_none=False)\n(loss := forward(inputs)).backward()\nrun(0)",
    ),
    "forward, backward and optimizer apart": (
        """
        shared = {}
        def first(x):
            shared["loss"] = forward(x)
            return shared["loss"]
        stages = [(first, [inputs]), (lambda: shared["loss"].backward(), []), (optimizer.step, [])]
        """,
        "loss = run(0)\nrun(1)\nrun(2)",
    ),
    "a frozen teacher's forward": (
        """
        teacher = copy.deepcopy(model).requires_grad_(False).eval()
        other = draw()
        stages = [(teacher, [inputs]), (teacher, [other])]
        """,
        "other.copy_(draw())\noptimizer.zero_grad()\ntarget = run(0).clone()\n"
        "(loss := (model(inputs) - target - run(1)).square().mean()).backward()\noptimizer.step()",
    ),
}
LOOPS = [
    "for step in range(5):\n    inputs.copy_(draw())",
    # The loop takes over the names that the captures used.
    "for index, static in enumerate([draw() for _ in range(5)]):\n    inputs.copy_(static)\n"
    "    out = stage = x = random.random()",
]
LOGS = ["print(loss.item())", "history.append(loss.detach().clone())", "pass"]
WARM_UP = """\
torch.cuda.synchronize()
with torch.cuda.stream(side):
    for _ in range(2):
        optimizer.zero_grad()
        forward(inputs).backward()
        optimizer.step()
torch.cuda.synchronize()
KEEPS_GRADIENTS = False
"""


def _filled(template, key, text):
    """Return the template with `{key}` replaced by lines at that key's indentation."""
    line = next(line for line in template.splitlines() if f"{{{key}}}" in line)
    return template.replace(line, indent(text, line[: len(line) - len(line.lstrip())]))


def healthy_script(seed):
    """Return a script. The first few seeds cover every spelling, place and part between them."""
    choose = random.Random(seed).choice

    def in_turn(options, stride):
        return list(options.values())[(seed + stride * (seed // len(options))) % len(options)]

    place, block = in_turn(PLACES, 1)
    stages, step = in_turn(PARTS, 0)
    capture = "with torch.cuda.stream(side):\n" + indent(
        _filled(in_turn(SPELLINGS, 2), "body", block), "    "
    )
    captures = _filled(dedent(place).replace("{{}}", "dict()"), "capture", capture)
    set_up = (
        f"{dedent(stages)}\nif not KEEPS_GRADIENTS: optimizer.zero_grad()\n"
        f"POOL = {choose(['()', '(torch.cuda.graph_pool_handle(),)'])}\n"
        f"torch.cuda.synchronize()\n{captures}\n"
    )
    loop = f"{choose(LOOPS)}\n{indent(step, '    ')}\n    {choose(LOGS)}\n"
    return (
        f"{PRELUDE}model = nn.Sequential({choose(MODELS)}).to(device)\n"
        f"optimizer = torch.optim.{choose(OPTIMIZERS)}\ninputs, history = draw(), []\n"
        f"{FORWARD}{WARM_UP}{(set_up + loop) * choose([1, 1, 2])}"  # Twice captures again.
        "print([float(loss) for loss in history])\n"
    )
