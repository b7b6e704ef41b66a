"""Find the frames in serialised `SequenceExample`s without parsing them.

Frames of one width lie at a fixed stride, so the few that are sampled can be cut straight out.
TensorFlow's parser copies every frame, which costs as much as reading the file. This code
vouches only for records in exactly the layout that protobuf writes, and leaves it the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_LONGEST_VARINT = 5


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _frame_header(width: int) -> bytes:
    """A Feature, in it a BytesList, and in that one value: three first fields."""
    header = b""
    for _ in range(3):
        header = bytes([_FIRST_FIELD]) + _varint(len(header) + width) + header
    return header


@dataclass(frozen=True)
class Layout:
    is_plain: tf.Tensor
    """Whether all records hold just these features, with equal numbers of well-formed frames."""
    contexts: tf.Tensor
    """Each record's context, which has the form of a serialised `Example`."""
    counts: tf.Tensor
    _records: tf.Tensor
    _widths: Mapping[str, int]
    _starts: Mapping[str, tf.Tensor]

    def frames(self, chosen: tf.Tensor) -> tf.Tensor:
        """For [videos, n] frame numbers, those frames' bytes with their features joined."""
        parts = []
        for name, width in self._widths.items():
            header = len(_frame_header(width))
            places = self._starts[name][:, None] + chosen * (header + width) + header
            parts.append(_cut(self._records, places, width))
        return tf.io.decode_raw(tf.strings.join(parts), tf.uint8)

    def first_frames(self, count: int) -> tf.Tensor:
        """In one cut per feature. What follows a video's last frame means nothing."""
        parts = []
        for name, width in self._widths.items():
            stride = len(_frame_header(width)) + width
            run = tf.strings.substr(self._records, self._starts[name], self.counts * stride)
            rows = tf.io.decode_raw(run, tf.uint8, fixed_length=count * stride)
            parts.append(tf.reshape(rows, [-1, stride])[:, -width:])
        return tf.concat(parts, axis=1)


def _cut(records: tf.Tensor, places: tf.Tensor, length: int) -> tf.Tensor:
    """`places` is [videos, n]. What lies past a record's end comes out short."""
    places = tf.minimum(places, tf.cast(tf.strings.length(records), tf.int64)[:, None])
    return tf.strings.substr(records[:, None], places, tf.ones_like(places) * length)


def _field(records: tf.Tensor, at: tf.Tensor, tag: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Whether a field with that tag is there, and where its content starts and ends."""
    size = 1 + _LONGEST_VARINT
    head = tf.io.decode_raw(_cut(records, at[:, None], size)[:, 0], tf.uint8, fixed_length=size)
    found, digits = tf.split(tf.cast(head, tf.int64), [1, _LONGEST_VARINT], axis=1)
    used = tf.math.cumprod(digits // 0x80, axis=1, exclusive=True)
    weights = tf.constant([0x80**place for place in range(_LONGEST_VARINT)], tf.int64)
    start = at + 1 + tf.reduce_sum(used, axis=1)
    return (
        found[:, 0] == tag,
        start,
        start + tf.reduce_sum(used * (digits % 0x80) * weights, axis=1),
    )


def find_layout(records: tf.Tensor, widths: Mapping[str, int]) -> Layout:
    sizes = tf.cast(tf.strings.length(records), tf.int64)
    zeros = tf.zeros_like(sizes)
    has_context, _, context_end = _field(records, zeros, _FIRST_FIELD)
    has_lists, at, end = _field(records, context_end, _SECOND_FIELD)
    checks = [has_context, has_lists, end == sizes]
    starts = dict.fromkeys(widths, zeros)
    lengths = dict.fromkeys(widths, zeros)
    # The entries of a map come in any order.
    for _ in widths:
        is_entry, entry, at = _field(records, at, _FIRST_FIELD)
        has_key, key, key_end = _field(records, entry, _FIRST_FIELD)
        has_value, start, end = _field(records, key_end, _SECOND_FIELD)
        checks += [is_entry, has_key, has_value, end == at]
        found = tf.strings.substr(records, tf.minimum(key, sizes), key_end - key)
        for name in widths:
            starts[name] = tf.where(found == name, start, starts[name])
            lengths[name] = tf.where(found == name, end - start, lengths[name])
    strides = {name: len(_frame_header(width)) + width for name, width in widths.items()}
    counts = tf.minimum(lengths[next(iter(widths))], sizes) // next(iter(strides.values()))
    numbers = tf.minimum(tf.range(tf.reduce_max(counts)), tf.maximum(counts - 1, 0)[:, None])
    for name, width in widths.items():
        header = _frame_header(width)
        headers = _cut(records, starts[name][:, None] + numbers * strides[name], len(header))
        checks += [lengths[name] == counts * strides[name], tf.reduce_all(headers == header, 1)]
    is_plain = tf.reduce_all([*checks, at == sizes, counts > 0])
    contexts = tf.strings.substr(records, zeros, context_end)
    return Layout(is_plain, contexts, counts, records, widths, starts)
