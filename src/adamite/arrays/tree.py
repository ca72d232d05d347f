"""Nested lists, tuples and dicts of arrays."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
"""An array, or lists, tuples and dicts that end in arrays."""

MAX_DEPTH = 500
"""Half of Python's usual limit on recursion. The functions here take one frame for each level."""


def flatten(tree: Tree) -> tuple[Tree, dict[str, Any]]:
    """The skeleton, and every leaf by its path, such as `['layer'][0]`.

    A skeleton is the containers alone, as dicts and lists, with None for each leaf.
    """
    leaves: dict[str, Any] = {}

    def visit(node: Tree, path: str, depth: int) -> Tree:
        if not isinstance(node, Mapping | list | tuple):
            leaves[path] = node
            return None
        if depth == MAX_DEPTH:
            raise ValueError(
                f"params is nested more than {MAX_DEPTH} deep, or holds itself, under "
                f"params{path[:40]}... Put its arrays in one list or dict."
            )
        children = {}
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            children[key] = visit(child, f"{path}[{key!r}]", depth + 1)
        return children if isinstance(node, Mapping) else list(children.values())

    return visit(tree, "", 0), leaves


def leaves_like(model: Tree, tree: Tree, name: str) -> list[Any]:
    """The leaves of `tree` in the order of the skeleton `model`, which it must match."""
    if model is None and type(tree) is np.ndarray:
        return [tree]
    leaves: list[Any] = []
    _collect(model, tree, (name,), leaves)
    return leaves


def _collect(model: Tree, tree: Tree, path: tuple[Any, ...], leaves: list[Any]) -> None:
    if model is None:
        if type(tree) is not np.ndarray and (
            tree is None or isinstance(tree, Mapping | list | tuple)
        ):
            raise _mismatch(path, f"is {_describe(tree)}", "an array")
        leaves.append(tree)
    elif isinstance(model, dict):
        if not isinstance(tree, Mapping) or tree.keys() != model.keys():
            raise _mismatch(path, f"is {_describe(tree)}", _describe(model))
        for key, child in model.items():
            _collect(child, tree[key], (*path, key), leaves)
    else:
        if not isinstance(tree, list | tuple) or len(tree) != len(model):
            raise _mismatch(path, f"is {_describe(tree)}", _describe(model))
        for key, child in enumerate(model):
            _collect(child, tree[key], (*path, key), leaves)


def _describe(node: Tree) -> str:
    if isinstance(node, Mapping):
        return f"a dict with the keys {list(node)}"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return "None" if node is None else f"of type {type(node).__name__}"


def _mismatch(path: tuple[Any, ...], found: str, wanted: str) -> ValueError:
    where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
    return ValueError(
        f"{where} {found}, but the optimizer was made with {wanted} there. Nothing was changed."
    )
