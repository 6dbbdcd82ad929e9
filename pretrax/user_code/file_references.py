"""Finds the files that a module locates through `__file__`, without executing it."""

import ast
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PATH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Path": Path,
    "str": str,
    "abspath": os.path.abspath,
    "realpath": os.path.realpath,
    "dirname": os.path.dirname,
    "join": os.path.join,
}
PATH_METHODS = ("resolve", "absolute", "joinpath", "with_name", "with_suffix")


def find_file_references(tree: ast.Module, module_path: Path) -> set[Path]:
    """Return the value of each longest expression in `tree` that derives a path from `__file__`.

    A value is a directory if the rest of the path is not constant, as in an f-string or a glob.
    """
    variables: dict[str, Any] = {"__file__": str(module_path)}
    references: set[Path] = set()

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("sys.path."):
            return
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and (value := _evaluate(node.value, variables)):
                variables[target.id] = value
                if Path(value).is_file():  # another module may import the variable
                    references.add(Path(os.path.normpath(value)))
                return
        if value := _evaluate(node, variables):
            references.add(Path(os.path.normpath(value)))
            return
        for child in ast.iter_child_nodes(node):
            visit(child)

    for statement in _list_objective_statements(tree):
        visit(statement)
    return references - {module_path}


def _list_objective_statements(tree: ast.Module) -> Iterator[ast.stmt]:
    """Omit what only a config or a script executes, which names corpora and outputs."""
    statements = [node for node in tree.body if not _is_main_block(node)]
    script_names = _list_names([node for node in tree.body if _is_main_block(node)])
    unused_functions = (script_names | {"get_config"}) - _list_names(statements)
    for node in sorted(
        statements, key=lambda node: isinstance(node, ast.FunctionDef | ast.ClassDef)
    ):
        if not (isinstance(node, ast.FunctionDef) and node.name in unused_functions):
            yield node


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _list_names(statements: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _evaluate(node: ast.AST, variables: dict[str, Any]) -> Any:
    """Return the path that `node` computes from `variables` and string literals, or None."""

    def compute(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.Name(id=name):
                return variables[name]
            case ast.Attribute(value=path, attr="parent"):
                return compute(path).parent
            case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int() as index)):
                return compute(path).parents[index]
            case ast.BinOp(left, ast.Div(), right):
                return compute(left) / compute(right)
            case ast.BinOp(left, ast.Add(), right):
                return compute(left) + compute(right)
            case ast.Call(ast.Attribute(path, method), arguments) if method in PATH_METHODS:
                return getattr(compute(path), method)(*map(compute, arguments))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                return PATH_FUNCTIONS[name](*map(compute, arguments))
        raise KeyError(node)

    if not isinstance(node, ast.expr) or variables.keys().isdisjoint(_list_names([ast.Expr(node)])):
        return None
    try:
        return compute(node)
    except LookupError, AttributeError, TypeError, ValueError:
        return None
