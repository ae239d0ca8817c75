"""The ways to change one node: mutmut's, and the classic deletions that it lacks."""

from collections.abc import Iterator

import libcst as cst
from mutmut.mutation import mutators

# Putting None for a value or an argument crashes at once, which would flatter the score.
# The only strings are messages and names.
_LEFT_OUT = ("argument", "string")
_MUTMUT = [
    (node_type, operator)
    for node_type, name, operator in mutators.mutation_operators
    if not name.startswith(_LEFT_OUT) and operator is not mutators.operator_assignment
]
_OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any", "reversed": "iter"}


def replacements(node: cst.CSTNode) -> Iterator[tuple[str, cst.CSTNode]]:
    """What may stand in a node's place, and which set of operators says so."""
    for node_type, operator in _MUTMUT:
        if isinstance(node, node_type):
            yield from (("mutmut", changed) for changed in operator(node))
    yield from (("added", changed) for changed in _added(node))


def _added(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    match node:
        case (
            cst.Expr(value=cst.Call())
            | cst.Assign(targets=[cst.AssignTarget(cst.Attribute() | cst.Subscript()), *_])
            | cst.AugAssign()
            | cst.Del()
            | cst.Break()
        ):
            yield cst.Pass()
        case cst.BooleanOperation() | cst.BinaryOperation(operator=cst.Add() | cst.Subtract()):
            yield node.left.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
            if isinstance(node, cst.BooleanOperation):
                yield node.right.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        case cst.If():
            yield node.with_changes(test=cst.Name("False"))
        case cst.Call(func=cst.Name(name)) if name in _OPPOSITES:
            yield node.with_changes(func=cst.Name(_OPPOSITES[name]))
