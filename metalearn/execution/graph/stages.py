"""Cutting a graph at its inner steps, so that a step that repeats is compiled once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from torch.fx import Graph, GraphModule, Node, map_arg

from metalearn.execution.graph.editing import is_view, kind_of, outputs_of, remove_dead
from metalearn.execution.graph.repetition import REPEAT, repetition_of
from metalearn.execution.torch_internals import BOUNDARY

# Compiling a shorter step several times is quicker than compiling a separate stage for it.
_FEWEST_OPERATORS = 20


@dataclass(frozen=True, eq=False)
class Routine:
    """Code that one or more stages run.

    Attributes:
        summed: In the last stage, how many of the outputs are added up over tasks; else ``None``.
        is_repeated: Whether several stages run it.
    """

    module: GraphModule
    summed: int | None
    is_repeated: bool

    @cached_property
    def is_long_loop(self) -> bool:
        """Whether the code is one call of ``REPEAT``, which runs other graphs."""
        return bool(self.module.graph.find_nodes(op="call_function", target=REPEAT))


@dataclass(frozen=True)
class Stage:
    """One call of a routine. Values go by their names in the whole graph."""

    routine: Routine
    inputs: list[str]
    outputs: list[str]
    last_uses: list[str] = field(default_factory=list)


def cut_into_stages(graph: Graph, summed: int) -> list[Stage]:
    _repeat_views_in_each_step(graph)
    *earlier, last = _stretches(graph)
    codes = [_code(stretch) for stretch in earlier]
    routines: dict[str, tuple[Routine, list[int]]] = {}
    stages = []
    for stretch, code in zip(earlier, codes, strict=True):
        if code not in routines:
            alike = [other for other, same in zip(earlier, codes, strict=True) if same == code]
            places = sorted({place for other in alike for place in _used_later(other)})
            module = _extract(stretch, [stretch[place] for place in places])
            routines[code] = Routine(module, None, is_repeated=len(alike) > 1), places
        routine, places = routines[code]
        stages.append(_stage(routine, stretch, [stretch[place] for place in places]))
    outputs = outputs_of(graph)
    stages.append(_stage(Routine(_extract(last, outputs), summed, False), last, outputs))
    last_user = {name: stage for stage in stages for name in (*stage.outputs, *stage.inputs)}
    for name, stage in last_user.items():
        stage.last_uses.append(name)
    return stages


def _stage(routine: Routine, stretch: list[Node], outputs: list[Node]) -> Stage:
    inputs = _inputs(stretch, outputs)
    return Stage(routine, [node.name for node in inputs], [node.name for node in outputs])


def _repeat_views_in_each_step(graph: Graph) -> None:
    """Give each step its own copies of view operators, so that no view passes between stages."""
    local: dict[Node, Node] = {}

    def in_this_step(node: Node) -> Node:
        if node not in local and is_view(node):
            local[node] = graph.node_copy(node, in_this_step)
        return local.get(node, node)

    for node in list(graph.nodes):
        if node.target is BOUNDARY:
            local.clear()
        elif not is_view(node):
            with graph.inserting_before(node):
                node.args, node.kwargs = map_arg((node.args, node.kwargs), in_this_step)
    remove_dead(graph)


def _stretches(graph: Graph) -> list[list[Node]]:
    """Divide the operators into repeated steps and the stretches around them."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    groups = groupby(calls, key=lambda node: node.target is BOUNDARY or repetition_of(node))
    steps = [list(nodes) for kind, nodes in groups if kind is not True]
    codes = [_code(step) for step in steps]
    counts = Counter(codes)
    stretches: list[list[Node]] = [[]]
    for step, code in zip(steps, codes, strict=True):
        if repetition_of(step[0]) or (counts[code] > 1 and len(step) >= _FEWEST_OPERATORS):
            stretches += [step, []]
        else:
            stretches[-1] += step
    return [*filter(None, stretches[:-1]), stretches[-1]]


def _inputs(stretch: list[Node], outputs: Sequence[Node] = ()) -> list[Node]:
    inside = set(stretch)
    used = [*(source for node in stretch for source in node.all_input_nodes), *outputs]
    return [node for node in dict.fromkeys(used) if node not in inside]


def _used_later(stretch: list[Node]) -> list[int]:
    inside = set(stretch)
    return [place for place, node in enumerate(stretch) if not inside.issuperset(node.users)]


def _code(stretch: list[Node]) -> str:
    """Equal for stretches that compute the same from inputs of the same shapes."""
    inputs = _inputs(stretch)
    names = {node: f"%{place}" for place, node in enumerate([*inputs, *stretch])}
    calls = [(node.target, map_arg((node.args, node.kwargs), names.get)) for node in stretch]
    return repr((list(map(kind_of, inputs)), calls))


def _extract(stretch: list[Node], outputs: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {}
    for place, node in enumerate(_inputs(stretch, outputs)):
        copies[node] = graph.placeholder(f"input_{place}")
        copies[node].meta = node.meta
    for node in stretch:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule({}, graph)
