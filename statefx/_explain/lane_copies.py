"""Finds the batched branches that build a lane's buffer anew, though most of it stays as it was.

XLA can spell such a copy in many ways, and the branch's jaxpr shows them all alike.
"""

from collections.abc import Iterator, Sequence

from statefx._cond.conditional import Conditional
from statefx._cost import work
from statefx._explain import lineage, report
from statefx._explain.arguments import REMEDIES, LargeArgument
from statefx._explain.findings import shape_of
from statefx._explain.staged_step import Staged
from statefx._jaxpr import analysis, arrays, table
from statefx._lanes.in_place import buffers


def of(staged: Staged, arguments: Sequence[LargeArgument]) -> Iterator[report.Copy]:
    state = {(arrays.size(each.aval), each.aval.dtype): each for each in arguments if each.is_state}
    for decision in staged.decisions:
        cond = decision.op
        if not isinstance(cond, Conditional) or not cond.lanes or cond.role != "forward":
            continue
        aliases, wholes = cond.aliases(), cond.operand_avals()
        large = [
            i for i in aliases if i is not None and work.is_large(wholes[i]) and buffers.is_buffer(cond.in_avals[i])
        ]
        for branch in cond.branches if large else ():
            # A select keeps most of a value only as far as its type can tell.
            if analysis.contains(branch, table.WRITES | {table.Kind.ASSEMBLE, table.Kind.PAD}):
                descents = zip(aliases, lineage.of_outputs(branch, large), buffers.kept(branch, aliases))
                for i in (i for i, descent, stays in descents if i in large and descent.get(i) and not stays):
                    if argument := state.get((arrays.size(wholes[i]), wholes[i].dtype)):
                        aval, how = cond.in_avals[i], "round trip"
                        yield report.Copy(
                            argument.path, shape_of(aval), arrays.nbytes(aval), False, REMEDIES[how], how, True
                        )
