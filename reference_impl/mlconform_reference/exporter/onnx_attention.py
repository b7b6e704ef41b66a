"""Attention in ONNX, with torch's answer for a row that may attend to nothing: zeros."""

import math
from typing import Any

import onnx
import onnxscript

op: Any = onnxscript.opset18


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def number(amount: float) -> Any:
        return op.CastLike(op.Constant(value_float=amount), query)

    *batch, rows, columns = range(len(key.shape))
    if enable_gqa:
        key, value = (_repeat_heads(each, query.shape[-3]) for each in (key, value))
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(op.CastLike(_size(query, -1), query)))
    scores = op.MatMul(
        op.Mul(query, op.CastLike(scale, query)), op.Transpose(key, perm=[*batch, columns, rows])
    )
    if is_causal:
        queries, keys = (op.Range(0, _size(each, -2), 1) for each in (query, key))
        is_earlier = op.GreaterOrEqual(op.Unsqueeze(queries, [1]), keys)
        scores = op.Add(scores, op.Where(is_earlier, number(0.0), number(-math.inf)))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if attn_mask.dtype == onnx.TensorProto.BOOL:
        bias = op.Where(attn_mask, number(0.0), number(-math.inf))
    else:
        bias = op.CastLike(attn_mask, query)
    is_open = op.Cast(op.Greater(bias, number(-math.inf)), to=onnx.TensorProto.FLOAT)
    has_a_key = op.Cast(op.ReduceSum(is_open, [-1]), to=onnx.TensorProto.BOOL)
    # An empty row is opened and then dropped, since a NaN would spoil the ranges of int8.
    weights = op.Softmax(op.Add(scores, op.Where(has_a_key, bias, number(0.0))), axis=-1)
    return op.Where(has_a_key, op.MatMul(weights, value), number(0.0))


def _size(tensor: Any, axis: int) -> Any:
    return op.Gather(op.Shape(tensor), axis)


def _repeat_heads(tensor: Any, heads: int) -> Any:
    return op.Gather(tensor, [head * tensor.shape[-3] // heads for head in range(heads)], axis=-3)
