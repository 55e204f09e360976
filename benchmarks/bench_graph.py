"""%tensor_graph with no recording, layout included. The peers' DOT goes through the same layout engine."""

import re
import time
import warnings
from collections.abc import Callable

import torchview
import torchviz
from common import DISTILGPT2, cell, peer, ratio, row, seconds, start_shell

from tensormagic._graph.layout import LayoutFailed, to_svg

shell = start_shell()
names = shell.user_ns
draw = cell(shell, "%tensor_graph -o report loss")
PATIENCE = 30


def picture(svg: str, taken: float) -> str:
    height = int(re.findall(r'height="(\d+)pt', svg)[0])
    nodes = svg.count('class="node"')
    return f"{nodes:,} nodes, {height:,} pt tall, {taken:.2f} s"


def ours(case: str) -> float:
    (taken,) = seconds(draw, repeats=3)
    row(case, picture(names["report"].svg, taken))
    return taken


def theirs(make_dot: Callable[[], str]) -> str:
    started = time.perf_counter()
    try:
        return picture(to_svg(make_dot(), PATIENCE), time.perf_counter() - started)
    except LayoutFailed as failure:
        return str(failure)


def torchviz_dot() -> str:
    return torchviz.make_dot(names["loss"]).source


CHAIN = "loss = torch.ones(2, requires_grad=True)\nfor _ in range({}): loss = loss.sin()"
cell(shell, CHAIN.format(10_000))()
tenth = ours("A chain of 10,000 ops")
cell(shell, CHAIN.format(100_000))()
ratio("Ten times the nodes", ours("A chain of 100,000 ops"), tenth, "the time")
peer("That chain, torchviz", lambda: theirs(torchviz_dot))

cell(
    shell, "w, loss = torch.eye(4, requires_grad=True), torch.ones(4)\nfor _ in range(300): loss = (w @ loss).tanh()"
)()
ours("300 steps that reuse one weight")
peer("Those steps, torchviz", lambda: theirs(torchviz_dot))

cell(shell, DISTILGPT2 + "loss = model(ids, labels=ids).loss")()
ours("distilgpt2's loss")
peer("distilgpt2, torchviz", lambda: theirs(torchviz_dot))
warnings.simplefilter("ignore")
names["model"].config.use_cache = False
peer(
    "distilgpt2, torchview",
    lambda: theirs(lambda: torchview.draw_graph(names["model"], names["ids"]).visual_graph.source),
)
