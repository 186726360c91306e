"""Cutting a failing case down, by edits to its syntax tree that keep it valid and failing."""

import ast
import re
import time

from fuzz_compare import compare
from fuzz_python import evaluate

_HOST_FUNCTIONS = ("buffers", "launch")


def _fails_alike(text, attempt, kind, trusts_interpreter):
    """The interpreter goes first, as it is quick, and as an edit may leave what the oracle understands."""
    try:
        evaluate(text, 1)
        if trusts_interpreter and compare(text, "interpreter"):
            return False
        difference = attempt(text)
    except Exception:
        return False
    return difference is not None and _signature(difference) == kind


def _signature(difference):
    """An edit can cause any CompileError, so there the message has to stay the same too."""
    first_line = re.sub(r"\d+", "", difference.detail.partition("\n")[0])
    return difference.kind, first_line if difference.kind == "CompileError" else ""


def _places(tree):
    """Each (list or node, key) that holds a statement or an expression of device code, outermost first."""
    statements, expressions = [], []
    for function in tree.body:
        if function.name in _HOST_FUNCTIONS:
            continue
        statements += ((function.body, at) for at in reversed(range(len(function.body))))
        for node in (inner for stmt in function.body for inner in ast.walk(stmt)):
            for field, value in ast.iter_fields(node):
                holder, items = (
                    (value, enumerate(value)) if type(value) is list else (vars(node), [(field, value)])
                )
                for key, item in items:
                    if isinstance(item, ast.stmt):
                        statements.append((holder, key))
                    elif isinstance(item, ast.expr) and field not in ("func", "target", "targets"):
                        expressions.append((holder, key))
    return statements + expressions


def _simpler(node):
    if isinstance(node, ast.stmt):
        inner = [[]] if not isinstance(node, ast.Pass) else []
        return inner + [block for field in ("body", "orelse") if (block := getattr(node, field, None))]
    if isinstance(node, ast.Name | ast.Constant | ast.Attribute):
        return []
    operands = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    found = [each for each in operands if isinstance(each, ast.expr) and not isinstance(each, ast.Constant)]
    constants = (
        ("True", "False") if isinstance(node, ast.Compare | ast.BoolOp) else ("i32(1)", "u32(1)", "f32(1)")
    )
    return found + [ast.parse(text, mode="eval").body for text in constants if len(ast.unparse(node)) > 8]


def _edited(text, position):
    """The case with each simpler thing in one place; None if it has no such place."""
    tree = ast.parse(text)
    if position >= len(places := _places(tree)):
        return None
    holder, key = places[position]
    original, texts = holder.copy(), []
    for other in _simpler(holder[key]):
        if isinstance(other, list):
            holder[:] = [*original[:key], *other, *original[key + 1 :]] or [ast.Pass()]
        else:
            holder[key] = other
        texts.append(_without_unused(ast.unparse(tree)))
    return texts


def _without_unused(text):
    tree = ast.parse(text)

    def names(*nodes):
        return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}

    kernel, buffers, launch = tree.body[-3:]
    for function in reversed(tree.body[:-3]):
        if function.name not in names(tree):
            tree.body.remove(function)
    call, made = launch.body[0].value, buffers.body[0].value
    used = [pair for pair in zip(kernel.args.args, call.args, strict=True) if pair[0].arg in names(kernel)]
    kernel.args.args, call.args = [parameter for parameter, _ in used], [value for _, value in used]
    launch.args.args = [each for each in launch.args.args if each.arg in names(call)]
    made.keywords = [each for each in made.keywords if each.arg in names(call)]
    return ast.unparse(tree) + "\n"


def shrink(case, attempt, difference, seconds):
    """The smallest text found in this time for which `attempt` gives the same kind of difference."""
    deadline, kind = time.monotonic() + seconds, _signature(difference)
    trusts_interpreter = compare(case.text, "interpreter", case.programs) is None

    def first_failing(texts):
        in_time = (text for text in texts if time.monotonic() < deadline)
        return next((text for text in in_time if _fails_alike(text, attempt, kind, trusts_interpreter)), None)

    text, before = _without_unused(first_failing(case.programs) or case.text), None
    while text != before:
        position, before = 0, text
        while time.monotonic() < deadline and (texts := _edited(text, position)) is not None:
            smaller = first_failing(each for each in texts if len(each) < len(text))
            text, position = smaller or text, position + (not smaller)
    return text
