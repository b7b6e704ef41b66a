"""Deep Bag of Frames, with its context gates and both heads."""

import functools

import tensorflow as tf

from mlconform_reference.trainer.video.layers import BatchNorm, ContextGate, Dense, Pass, Weights

# The Model Garden's functions of these names. The others are Keras's, and so those of tf.nn.
_ACTIVATIONS = {"gelu": functools.partial(tf.nn.gelu, approximate=True), "linear": tf.identity}


class Dbof:
    def __init__(self, weights: Weights, features: int, classes: int) -> None:
        config = self._config = weights.config
        head = config.agg_model
        self._classes = classes
        self._activation = _ACTIVATIONS.get(config.activation) or getattr(tf.nn, config.activation)
        clusters, hidden = config.cluster_size, config.hidden_size
        self._cluster = Dense(weights, "cluster", features, clusters)
        self._hidden = Dense(weights, "hidden", clusters, hidden)
        sizes = {"input": features, "cluster": clusters, "hidden": hidden}
        self._norms = {
            name: BatchNorm(weights, f"{name}_bn", size)
            for name, size in sizes.items()
            if config.add_batch_norm
        }
        if head.type == "moe":
            self._mixing = Dense(weights, "mixing", hidden, classes * (head.num_mixtures + 1))
            self._experts = Dense(weights, "experts", hidden, classes * head.num_mixtures)
        else:
            self._logistic = Dense(weights, "logistic", hidden, classes)
        bottleneck = config.context_gate_cluster_bottleneck_size
        gates = {
            "cluster": (config.use_context_gate_cluster_layer, clusters, bottleneck),
            "input": (head.use_input_context_gate, hidden, 0),
            "output": (head.use_output_context_gate, classes, 0),
        }
        self._gates = {
            name: ContextGate(weights, f"{name}_gate", size, narrow)
            for name, (is_used, size, narrow) in gates.items()
            if is_used
        }

    def __call__(self, frames: tf.Tensor, lengths: tf.Tensor, run: Pass) -> tf.Tensor:
        """From [videos, frames, features] to probabilities, [videos, classes]."""
        mask = tf.sequence_mask(lengths, tf.shape(frames)[1], tf.float32)[..., None]
        clusters = self._clusters(frames, tf.reshape(mask, [-1, 1]), run)
        shape = tf.concat([tf.shape(frames)[:2], [self._config.cluster_size]], axis=0)
        rows = self._hidden(self._pooled(tf.reshape(clusters, shape), mask))
        every = tf.ones_like(rows[:, :1])
        if self._norms:
            rows = self._norms["hidden"](rows, every, run)
        rows = self._gated("input", self._activation(rows), every, run)
        return self._gated("output", self._head(rows), every, run)

    def _gated(self, name: str, rows: tf.Tensor, mask: tf.Tensor, run: Pass) -> tf.Tensor:
        return self._gates[name](rows, mask, run) if name in self._gates else rows

    def _clusters(self, frames: tf.Tensor, mask: tf.Tensor, run: Pass) -> tf.Tensor:
        rows = tf.math.l2_normalize(tf.reshape(frames, [-1, frames.shape[-1]]), axis=1)
        if self._norms:
            rows = self._cluster.after_affine(rows, *self._norms["input"].affine(rows, mask, run))
            rows = self._norms["cluster"](rows, mask, run)
        else:
            rows = self._cluster(rows)
        return self._gated("cluster", self._activation(rows), mask, run)

    def _pooled(self, clusters: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        if self._config.pooling_method == "average":
            shares = mask / tf.reduce_sum(mask, axis=1, keepdims=True)
            return tf.squeeze(tf.matmul(shares, clusters, transpose_a=True), axis=1)
        if self._config.pooling_method == "max":
            return tf.reduce_max(clusters + (1 - mask) * tf.float32.min, axis=1)
        signs = tf.stop_gradient(tf.sign(clusters) * mask)
        squares = tf.reduce_sum(tf.square(clusters) * signs, axis=1)
        return tf.math.divide_no_nan(squares, tf.reduce_sum(clusters * signs, axis=1))

    def _head(self, rows: tf.Tensor) -> tf.Tensor:
        head = self._config.agg_model
        if head.type == "logistic":
            return tf.sigmoid(self._logistic(rows))
        mixtures = head.num_mixtures
        shares = tf.nn.softmax(tf.reshape(self._mixing(rows), [-1, mixtures + 1]))
        opinions = tf.sigmoid(tf.reshape(self._experts(rows), [-1, mixtures]))
        mixed = tf.reduce_sum(shares[:, :mixtures] * opinions, axis=1)
        return tf.reshape(mixed, [-1, self._classes])
