"""What the annotations of a kernel's parameters ask of its arguments."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, get_args, get_origin

from tilewire._annotations import (
    ArrayAnnotation,
    ConstantAnnotation,
    ListAnnotation,
    RestrictAnnotation,
    ScalarAnnotation,
)
from tilewire._dtypes import DType, int32


@dataclass(frozen=True)
class Rule:
    constant: bool = False
    integer_dtype: DType = int32
    array: ArrayAnnotation = field(default_factory=ArrayAnnotation)
    list_element: ArrayAnnotation = field(default_factory=ArrayAnnotation)
    restrict: bool = False
    # For `tuple[...]`: a rule for each item, or with `repeats` one for all. A tuple that has none
    # passes its own rule to its items.
    items: tuple[Rule, ...] | None = None
    repeats: bool = False


def annotations_of(function: Callable[..., object], scope: dict[str, Any]) -> dict[str, object]:
    """Each parameter's annotation, with strings evaluated among its globals and `scope`."""
    function = inspect.unwrap(function)
    annotations: dict[str, object] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            # The front end refuses these, with their place in the source.
            continue
        annotations[name] = parameter.annotation
        # A quoted annotation is quoted twice under `from __future__ import annotations`.
        for _ in range(2):
            if isinstance(text := annotations[name], str):
                annotations[name] = _evaluate(text, function.__globals__, scope)
    return annotations


def _evaluate(text: str, names: dict[str, Any], scope: dict[str, Any]) -> object:
    if "[" not in text and "." in text and text.partition(".")[0] not in {*names, *scope}:
        # Such as `torch.Tensor`, imported only for a type checker. Ours are never among those.
        return None
    return eval(text, names, scope)


def rule_for(annotation: object, outer: Rule | None = None) -> Rule:
    """Raises TypeError for annotations that contradict each other."""
    rule = outer or Rule()
    if get_origin(annotation) is Annotated:
        annotation, *metadata = get_args(annotation)
        for item in sorted(metadata, key=lambda item: not isinstance(item, ConstantAnnotation)):
            rule = _apply(item, rule)
    if get_origin(annotation) is not tuple or annotation is typing.Tuple:  # noqa: UP006
        return rule
    items = [item for item in get_args(annotation) if item != ()]
    repeats = len(items) == 2 and items[1] is Ellipsis
    item_rules = tuple(rule_for(item, rule) for item in (items[:1] if repeats else items))
    return replace(rule, items=item_rules, repeats=repeats)


def _apply(metadata: object, rule: Rule) -> Rule:
    match metadata:
        case ConstantAnnotation():
            return replace(rule, constant=True)
        case RestrictAnnotation():
            return replace(rule, restrict=True)
        case ScalarAnnotation() | ArrayAnnotation() | ListAnnotation() if rule.constant:
            raise TypeError(f"ct.Constant cannot be combined with {type(metadata).__name__}")
        case ScalarAnnotation():
            return replace(rule, integer_dtype=metadata.dtype)
        case ArrayAnnotation():
            return replace(rule, array=metadata, list_element=metadata)
        case ListAnnotation():
            return replace(rule, list_element=metadata.element)
    return rule
