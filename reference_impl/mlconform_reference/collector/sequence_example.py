"""A trajectory as TensorFlow's `SequenceExample`, without importing TensorFlow."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"bytes": _Field.TYPE_BYTES, "float": _Field.TYPE_FLOAT, "int64": _Field.TYPE_INT64}
_LISTS = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
_PLAIN = frozenset(_LISTS)
# Each message's fields, numbered from 1. A star means "repeated". On the wire, a map is a list of
# pairs, and a string is bytes.
_MESSAGES = {
    "BytesList": {"value": "*bytes"},
    "FloatList": {"value": "*float"},
    "Int64List": {"value": "*int64"},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "NamedFeature": {"key": "bytes", "value": "Feature"},
    "Features": {"feature": "*NamedFeature"},
    "FeatureList": {"feature": "*Feature"},
    "NamedFeatureList": {"key": "bytes", "value": "FeatureList"},
    "FeatureLists": {"feature_list": "*NamedFeatureList"},
    "SequenceExample": {"context": "Features", "feature_lists": "FeatureLists"},
}


@functools.cache
def _message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            label = _Field.LABEL_REPEATED if kind[0] == "*" else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := kind.lstrip("*")) in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, kind
    # A pool of its own, so that nothing clashes with TensorFlow's in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


def serialize(context: Mapping[str, str | float], features: Mapping[str, Sequence[Any]]) -> bytes:
    """`features` has one value per step for each name."""
    example = _message_class()()
    add_entry = example.context.feature.add
    for name, value in context.items():
        (scalar,) = flat(value)
        getattr(add_entry(key=name.encode()).value, _LISTS[type(scalar)]).value.append(scalar)
    for name, column in features.items():
        add_step = example.feature_lists.feature_list.add(key=name.encode()).value.feature.add
        kind, steps = _typed(name, column)
        for values in steps:
            getattr(add_step(), kind).value.extend(values)
    serialized: bytes = example.SerializeToString()
    return serialized


def parse_example(example: bytes) -> tuple[dict[str, list[Any]], dict[str, list[list[Any]]]]:
    """Its context by name, and by name the values of each step."""

    def values(feature: Any) -> list[Any]:
        return [*feature.bytes_list.value, *feature.float_list.value, *feature.int64_list.value]

    parsed = _message_class().FromString(example)
    context = {each.key.decode(): values(each.value) for each in parsed.context.feature}
    lists = parsed.feature_lists.feature_list
    return context, {each.key.decode(): list(map(values, each.value.feature)) for each in lists}


def flat(value: Any) -> list[Any]:
    """The plain values in a scalar, a nested list or an array."""
    if type(value) in _PLAIN:
        return [value]
    if isinstance(value, list | tuple):
        if _PLAIN.issuperset(map(type, value)):
            return list(value)
        return [scalar for part in value for scalar in flat(part)]
    if hasattr(value, "tolist"):
        return flat(value.tolist())
    return [value.encode(errors="surrogateescape") if isinstance(value, str) else value]


def _typed(name: str, column: Sequence[Any]) -> tuple[str, list[list[Any]]]:
    """One type for all steps, since TensorFlow cannot parse a list that changes its type."""
    steps = list(map(flat, column))
    types = set(map(type, itertools.chain.from_iterable(steps)))
    if len(types) == 1 and (kind := _LISTS.get(next(iter(types)))):
        return kind, steps
    if all(issubclass(kind, int) for kind in types):
        return "int64_list", [list(map(int, step)) for step in steps]
    if all(issubclass(kind, int | float) for kind in types):
        return "float_list", steps
    found = " and ".join(sorted(kind.__name__ for kind in types))
    raise TypeError(f"The feature {name!r} holds {found}. Give it either numbers or bytes.")
