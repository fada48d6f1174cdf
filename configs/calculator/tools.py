"""A calculator. What the model writes is parsed and walked, and never run."""

import ast
import operator
from fractions import Fraction

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SIGNS = {ast.UAdd: 1, ast.USub: -1}
_LONGEST = 200  # with no powers, this also bounds the size of a result


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * /, as in (12 + 3.5) * 4
    """
    if len(expression) > _LONGEST:
        raise ValueError(f"the expression is longer than {_LONGEST} characters")
    result = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(result) if result.denominator == 1 else f"{float(result):.12g}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)] * _value(operand)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")
