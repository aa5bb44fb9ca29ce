"""Where the paths through a function's code part, and meet again."""

import functools
from types import CodeType

import networkx

from fxquant.trace.instructions import Instruction, instructions


def post_dominator(code: CodeType, index: int) -> int:
    """The next instruction that each path from this one reaches, unless it raises.

    The index after the last instruction stands for the function's return.
    """
    return _post_dominators(code).get(index, len(instructions(code)))


def is_guarded(steps: list[Instruction], index: int, handler: int) -> bool:
    """A jump or a return cannot raise, so the compiler may have left it outside."""
    return index < len(steps) and (
        handler in steps[index].catchers or steps[index].name in ("JUMP", "RETURN_VALUE")
    )


def end_of_try(code: CodeType, start: int, handler: int) -> int:
    """Where the ways out of a body that begins at ``start`` meet those out of its handler."""
    steps, later, flow = instructions(code), _post_dominators(code), _flow(code)
    flow.remove_edges_from([e for e in flow.edges if not is_guarded(steps, e[0], handler)])
    exits = [i for i in networkx.descendants(flow, start) if not is_guarded(steps, i, handler)]
    end = len(steps)
    chains = [_chain(later, i, end) for i in (*exits, handler) if i in later or i == end]
    common = (i for chain in chains[:1] for i in chain if all(i in other for other in chains))
    return next(common, end) if exits else end


def _chain(later: dict[int, int], index: int, end: int) -> list[int]:
    chain = [index]
    while chain[-1] != end:
        chain.append(later[chain[-1]])
    return chain


@functools.lru_cache(maxsize=1024)
def _post_dominators(code: CodeType) -> dict[int, int]:
    return networkx.immediate_dominators(_flow(code).reverse(), len(instructions(code)))


def _flow(code: CodeType) -> networkx.DiGraph:
    steps, flow = instructions(code), networkx.DiGraph()
    flow.add_node(len(steps))
    for index, step in enumerate(steps):
        targets = [index + 1] * step.goes_on + [len(steps)] * (step.name == "RETURN_VALUE")
        flow.add_edges_from((index, each) for each in (*targets, step.target) if each is not None)
    return flow


@functools.lru_cache(maxsize=1024)
def is_loop_test(code: CodeType, index: int, tops: tuple[int, ...]) -> bool:
    """Whether a branch decides if it will run again, but not through a ``for`` or ``tops``."""
    flow = _flow(code)
    around = (
        start
        for start, step in enumerate(instructions(code)[:index])
        if step.name == "FOR_ITER" and index < (step.target or 0)
    )
    flow.remove_nodes_from([post_dominator(code, index), *around, *tops])
    return any(networkx.has_path(flow, each, index) for each in flow.successors(index))


def always_raises(steps: list[Instruction], start: int) -> bool:
    """Whether each path from ``start`` ends in a ``raise``."""
    pending, seen = [start], set()
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        step = steps[index]
        # A loop that began before `start` goes on with the forward's work.
        is_outer_loop = step.target is not None and step.target <= index and step.target < start
        if step.name in ("RETURN_VALUE", "YIELD_VALUE") or is_outer_loop:
            return False
        pending += [] if step.target is None else [step.target]
        pending += [index + 1] if step.goes_on else []
    return True
