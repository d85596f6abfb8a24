"""Moves a slice of read-only data into the branches that use it.

`scan` slices its inputs before it runs its body, and a conditional needs its operands in memory. So a layer
that is skipped still has its weights copied. The edit turns

    w = dynamic_slice(stacked, i)                  y = case(p) {x} {
    y = case(p) {x} {dot(x, w)}          into          w = dynamic_slice(stacked, i)
                                                       dot(x, w) }

On its way a slice may pass reshapes and casts, which move with it, the barrier of `jax.checkpoint`, and
calls: JAX 0.10 makes the body of a `scan` a function. Only data that nothing overwrites is sliced later, or
XLA would have to keep a copy of all of it. A conditional of the user's own is left as it is.

On a CPU, a `scan` that runs 2 of its 12 layers takes 3 times as long without this. It needs the finished module: a
lowering rule cannot see yet whether the loop overwrites the data, nor on JAX 0.10 the slice at all.
"""

import collections
from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func
from jax.extend.mlir.dialects import stablehlo as hlo

from statefx._hlo import module_hook, read_order

_SLICES = frozenset({"stablehlo.dynamic_slice", "stablehlo.slice"})
_VIEWS = _SLICES | {"stablehlo.reshape", "stablehlo.transpose", "stablehlo.convert"}
_CALL, _CASE, _BARRIER = "func.call", "stablehlo.case", "stablehlo.optimization_barrier"

OWN_SCOPE = "statefx_own"  # The name scope right around each conditional that statefx emits.


def request(module: ir.Module, operands: Sequence[ir.Value], least_elements: int) -> None:
    """Asks for the edit, if one of a conditional's operands is large enough to gain by it."""
    if any(read_order.size(operand) >= least_elements for operand in operands):
        module_hook.when_finished(module, _edit, least_elements)


def _edit(module: ir.Module, least_elements: int) -> None:
    program = _Program(module, least_elements)
    # A function comes after its callers, and must be edited before they take a copy of it.
    slices = [op for op in reversed(program.operations) if program.slices_read_only_data(op)]
    for op in slices:
        if program.can_wait(op.results[0]):
            program.sink(op)
    if program.has_copied_functions:
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


class _Program:
    def __init__(self, module: ir.Module, least_elements: int) -> None:
        self.module, self.least_elements = module, least_elements
        self.functions = ir.SymbolTable(module.operation)
        self.has_copied_functions = False
        self.operations: list[ir.Operation] = []  # The slices and calls, as they were before any edit.
        self.callers: dict[str, list[ir.Operation]] = collections.defaultdict(list)
        module.operation.walk(self._note)

    def _note(self, op: ir.Operation) -> ir.WalkResult:
        if op.name == _CALL:
            self.callers[op.attributes["callee"].value].append(op)
        if op.name == _CALL or op.name in _SLICES:
            self.operations.append(op)
        return ir.WalkResult.ADVANCE

    def is_large(self, value: ir.Value) -> bool:
        return read_order.size(value) >= self.least_elements

    def body_of(self, call: ir.Operation) -> ir.Block:
        return self.functions[call.attributes["callee"].value].regions[0].blocks[0]

    def is_view(self, op: ir.Operation) -> bool:
        """Whether an operation only picks or rearranges elements of its first operand."""
        if op.name != _CALL:
            return op.name in _VIEWS
        names = (inner.operation.name for inner in self.body_of(op).operations)
        is_plain = all(name in _VIEWS or name in ("stablehlo.constant", "func.return") for name in names)
        return (
            is_plain and len(op.results) == 1 and len(op.operands) > 0 and not any(map(self.is_large, op.operands[1:]))
        )

    def slices_read_only_data(self, op: ir.Operation) -> bool:
        if not self.is_view(op) or not self.is_large(op.results[0]):
            return False
        # A view without an index is the same on every trip of a loop, and XLA would compute it before the loop.
        is_outside_loops = op.parent == self.functions["main"].operation
        return (len(op.operands) > 1 or is_outside_loops) and self.is_read_only(op.operands[0])

    def is_read_only(self, value: ir.Value) -> bool:
        """Whether this is a constant, an invariant of a loop, or an argument that is only sliced."""
        if not isinstance(value, ir.BlockArgument):
            return value.owner.name == "stablehlo.constant"
        block, position = value.owner, value.arg_number
        parent = block.owner.operation
        if parent.name == "stablehlo.while":
            returned = block.operations[len(block.operations) - 1].operands
            return len(returned) == len(block.arguments) and returned[position] == value
        if parent.name != "func.func":
            return False
        calls = self.callers[parent.attributes["sym_name"].value]
        if calls:
            return all(self.is_read_only(call.operands[position]) for call in calls)
        return all(self.is_view(use.owner.operation) for use in value.uses)

    def can_wait(self, value: ir.Value) -> bool:
        """Whether only branches need a value. With two conditionals it would be computed twice, so it stays."""
        takers = set()
        for use, user in _uses(value):
            if _is_own_conditional(user) and use.owner.operation != user:
                # Reusing a forward pass leaves a conditional behind that XLA will drop.
                if _is_used(user):
                    takers.add(user)
            elif user != use.owner.operation:
                return False
            elif self.is_view(user):
                if use.operand_number != 0 or not self.can_wait(user.results[0]):
                    return False
            elif user.name == _BARRIER:
                if not self.can_wait(user.results[use.operand_number]):
                    return False
            elif user.name == _CALL and self.can_wait(self.body_of(user).arguments[use.operand_number]):
                takers.add(user)
            else:
                return False
        return len(takers) <= 1

    def sink(self, op: ir.Operation) -> None:
        """Replaces `op`, whose result can wait, by a copy in each branch that needs it."""
        value = op.results[0]
        # Each step changes the uses, and one that moves a later view adds new ones.
        while found := next(_uses(value), None):
            use, user = found
            if user.name == _CASE:
                self._into_branches(op, user)
            elif self.is_view(user):
                self.sink(user)
            elif user.name == _BARRIER:
                _leave_barrier(user, use.operand_number)
            else:
                self._into_function(op, user, use.operand_number)
        op.erase()

    def _into_branches(self, op: ir.Operation, case: ir.Operation) -> None:
        for region in case.regions:
            branch = region.blocks[0]
            uses = [
                use for use in op.results[0].uses if read_order.ancestor_in(branch, use.owner.operation) is not None
            ]
            if uses:
                copy = op.clone(ir.InsertionPoint.at_block_begin(branch)).operation
                for user, position in [(use.owner, use.operand_number) for use in uses]:
                    user.operands[position] = copy.results[0]
                if self.can_wait(copy.results[0]):
                    self.sink(copy)

    def _into_function(self, op: ir.Operation, call: ir.Operation, position: int) -> None:
        """Calls a copy of the function that takes the operands of `op`, last, in place of its result."""
        function = self.body_of(call).owner.operation.clone(ir.InsertionPoint(self.module.body))
        name = self.functions.insert(function).value
        self.has_copied_functions = True
        body = function.regions[0].blocks[0]
        copy = op.clone(ir.InsertionPoint.at_block_begin(body)).operation
        for i, operand in enumerate(op.operands):
            copy.operands[i] = body.add_argument(operand.type, op.location)
        body.arguments[position].replace_all_uses_with(copy.results[0])
        body.erase_argument(position)

        results = [result.type for result in call.results]
        signature = ir.FunctionType.get([argument.type for argument in body.arguments], results)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        if "arg_attrs" in function.attributes:
            kept = _without(list(function.attributes["arg_attrs"]), position)
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(kept + [ir.DictAttr.get({})] * len(op.operands))

        operands = [*_without(list(call.operands), position), *op.operands]
        new_call = func.CallOp(results, name, operands, loc=call.location, ip=ir.InsertionPoint(call))
        for key in call.attributes:
            if key != "callee":
                new_call.attributes[key] = call.attributes[key]
        _replace(call, new_call.results)
        self.sink(copy)


def _leave_barrier(barrier: ir.Operation, position: int) -> None:
    """Hands one operand past a barrier. The others still keep a recomputation apart from the original."""
    operands = list(barrier.operands)
    results = []
    if others := _without(operands, position):
        results = list(hlo.OptimizationBarrierOp(others, loc=barrier.location, ip=ir.InsertionPoint(barrier)).results)
    results.insert(position, operands[position])
    _replace(barrier, results)


def _uses(value: ir.Value) -> Iterator[tuple[ir.OpOperand, ir.Operation]]:
    """Each use of a value, with the operation in the value's own block that is or holds the user."""
    block = value.owner if isinstance(value, ir.BlockArgument) else value.owner.operation.block
    return ((use, read_order.ancestor_in(block, use.owner.operation)) for use in value.uses)


def _is_used(op: ir.Operation) -> bool:
    return any(True for result in op.results for _ in result.uses)


def _is_own_conditional(op: ir.Operation) -> bool:
    return op.name == _CASE and f'{OWN_SCOPE}/cond"' in str(op.location)


def _without(items: list[ir.Value], position: int) -> list[ir.Value]:
    return items[:position] + items[position + 1 :]


def _replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()
