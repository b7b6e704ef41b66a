"""Nested outputs as a flat list, and back. A dict's values come in the order of its sorted keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlconform_reference.exporter.errors import ExportError

Schema = dict[str, Any]
"""{"type": "tensor" or "none"}, or a "list", "tuple" or "dict" with "items" (and "keys")."""


def describe(value: Any, path: str = "output") -> Schema:
    if value is None:
        return {"type": "none"}
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return {"type": "tensor"}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        keys = sorted(value)
        items = [describe(value[key], f"{path}.{key}") for key in keys]
        return {"type": "dict", "keys": keys, "items": items}
    if isinstance(value, list | tuple):
        items = [describe(each, f"{path}.{place}") for place, each in enumerate(value)]
        return {"type": "list" if isinstance(value, list) else "tuple", "items": items}
    raise ExportError(
        f"The model's {path} is of the type {type(value).__name__}. Return tensors, in any nest of "
        "lists, tuples and dicts with text keys."
    )


def leaves(schema: Schema, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str | int, ...]]:
    if schema["type"] == "tensor":
        yield path
    for place, item in enumerate(schema.get("items", ())):
        yield from leaves(item, (*path, schema["keys"][place] if "keys" in schema else place))


def flatten(schema: Schema, value: Any) -> list[Any]:
    flat = []
    for path in leaves(schema):
        leaf = value
        for step in path:
            leaf = leaf[step]
        flat.append(leaf)
    return flat


def unflatten(schema: Schema, flat: Sequence[Any]) -> Any:
    remaining = iter(flat)

    def build(node: Schema) -> Any:
        if node["type"] in ("tensor", "none"):
            return next(remaining) if node["type"] == "tensor" else None
        items = list(map(build, node["items"]))
        if node["type"] == "dict":
            return dict(zip(node["keys"], items, strict=True))
        return items if node["type"] == "list" else tuple(items)

    return build(schema)
