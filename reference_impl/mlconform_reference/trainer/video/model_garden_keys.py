"""The keys of the Model Garden's YT8M configs, today's and the earlier ones, that ours lack."""

from collections.abc import Callable, Mapping
from typing import Any

from mlconform_reference._config.third_party_keys import (
    ThirdPartyKey,
    only,
    same_as,
    without_effect,
)

_MODEL = "task.model"
_HEAD = f"{_MODEL}.agg_model"
_OPTIMIZER = "trainer.optimizer_config"

_Setting = Callable[[str], Any]


def _head_by_class(value: Any, setting: _Setting) -> Mapping[str, Any]:
    if value not in ("MoeModel", "LogisticModel"):
        raise ValueError("give 'MoeModel' or 'LogisticModel'")
    return {f"{_HEAD}.type": value.removesuffix("Model").lower()}


def _of_experts(name: str) -> ThirdPartyKey:
    """There, the logistic head has no gates, whatever the section of the other head says."""
    return lambda value, setting: (
        {f"{_HEAD}.{name}": value} if setting(f"{_HEAD}.type") == "moe" else {}
    )


def _bottleneck(value: Any, setting: _Setting) -> Mapping[str, Any]:
    """There, it takes a gate and at least two units."""
    is_unused = value == 1 or not setting(f"{_MODEL}.use_context_gate_cluster_layer")
    return {f"{_MODEL}.context_gate_cluster_bottleneck_size": 0 if is_unused else value}


def _for_each_feature(accepted: Any) -> ThirdPartyKey:
    def check(value: Any, setting: _Setting) -> Mapping[str, Any]:
        if not isinstance(value, list | tuple) or any(each != accepted for each in value):
            raise ValueError(f"only {accepted!r} is supported, for each feature")
        return {}

    return check


def _shuffle_seed(value: Any, setting: _Setting) -> Mapping[str, Any]:
    return {} if value is None else {"trainer.seed": value}


def _all(rule: ThirdPartyKey, names: str) -> dict[str, ThirdPartyKey]:
    return dict.fromkeys(names.split(), rule)


def _data(section: str, *, is_training: bool) -> dict[str, ThirdPartyKey]:
    return {
        "num_frames": same_as(f"{section}.num_sample_frames"),
        "seed": _shuffle_seed if is_training else without_effect,
        "is_training": only(is_training),
        # Training repeats its data before it batches, and so has no remainder.
        "drop_remainder": without_effect if is_training else only(False),
        "feature_sources": _for_each_feature("feature"),
        "feature_dtypes": _for_each_feature("uint8"),
        "feature_from_bytes": _for_each_feature(True),
        "file_type": only("tfrecord"),
        "block_length": only(1),
        "sharding": only(True),
        **_all(only(""), "tfds_name tfds_split tfds_data_dir tfds_skip_decoding_feature"),
        **_all(only(None), "tf_data_service_address tf_data_service_job_name trainer_id"),
        **_all(
            only(False),
            "cache tfds_as_supervised enable_tf_data_service apply_tf_data_service_before_batching "
            "enable_shared_tf_data_service_between_parallel_trainers",
        ),
        # The Model Garden never reads these, or they leave its results as they are.
        **_all(
            without_effect,
            "name split num_devices num_examples random_seed temporal_stride include_video_id "
            "prefetch_buffer_size ram_budget autotune_algorithm deterministic",
        ),
    }


_NO_CLIP = _all(
    only(None, advice="Use task.gradient_clip_norm"), "clipnorm clipvalue global_clipnorm"
)
_NAMED = _all(without_effect, "name")

_BY_SECTION: dict[str, dict[str, ThirdPartyKey]] = {
    "task": {
        "top_k": same_as("task.evaluation.top_k"),
        "top_n": only(None),
        "init_checkpoint": only(""),
        "differential_privacy_config": only(None),
        **_all(without_effect, "name num_readers allow_image_summary"),
    },
    _MODEL: {
        "sample_random_frames": same_as(
            "task.train_data.sample_random_frames", "task.validation_data.sample_random_frames"
        ),
        "is_training": only(True),
        "yt8m_agg_classifier_model": _head_by_class,
        "backbone.type": only("dbof"),
        "head.type": same_as(f"{_HEAD}.type"),
        "head.logistic.return_logits": without_effect,
    },
    f"{_MODEL}.backbone.dbof": {
        "cluster_size": same_as(f"{_MODEL}.cluster_size"),
        "hidden_size": same_as(f"{_MODEL}.hidden_size"),
        "add_batch_norm": same_as(f"{_MODEL}.add_batch_norm"),
        "pooling_method": same_as(f"{_MODEL}.pooling_method"),
        "use_context_gate_cluster_layer": same_as(f"{_MODEL}.use_context_gate_cluster_layer"),
        "context_gate_cluster_bottleneck_size": _bottleneck,
    },
    f"{_MODEL}.head.moe": {
        "num_mixtures": _of_experts("num_mixtures"),
        "use_input_context_gate": _of_experts("use_input_context_gate"),
        "use_output_context_gate": _of_experts("use_output_context_gate"),
        "vocab_as_last_dim": without_effect,  # the order of a kernel's columns
    },
    f"{_MODEL}.norm_activation": {
        "activation": same_as(f"{_MODEL}.activation"),
        "norm_momentum": same_as(f"{_MODEL}.norm_momentum"),
        "norm_epsilon": same_as(f"{_MODEL}.norm_epsilon"),
        "use_sync_bn": only(False),
    },
    "task.train_data": _data("task.train_data", is_training=True),
    "task.validation_data": _data("task.validation_data", is_training=False),
    "task.losses": {"name": only("binary_crossentropy"), "from_logits": only(False)},
    "task.evaluation.average_precision": {
        "top_k": same_as("task.evaluation.top_k"),
        "top_n": only(None),
        "return_per_class_ap": only(False),
    },
    "runtime": {
        "worker_hosts": only(None),
        "loss_scale": only(None, "dynamic"),
        **_all(only(-1), "task_index default_shard_dim"),
        "num_cores_per_replica": only(1),
        "use_tpu_mp_strategy": only(False),
        **_all(
            without_effect,
            "gpu_thread_mode dataset_num_private_threads per_gpu_thread_count all_reduce_alg "
            "num_packs run_eagerly batchnorm_spatial_persistent tpu_enable_xla_dynamic_padder",
        ),
    },
    "trainer": {
        "loss_upper_bound": only(1e6),
        "validation_summary_subdir": only("validation"),
        **_all(only(0), "recovery_begin_steps recovery_max_trials"),
        **_all(
            without_effect,
            "train_tf_while_loop train_tf_function eval_tf_function eval_tf_while_loop "
            "allow_tpu_summary preemption_on_demand_checkpoint",
        ),
    },
    _OPTIMIZER: {"ema": only(None)},
    f"{_OPTIMIZER}.optimizer.sgd": {"decay": only(0), **_NO_CLIP, **_NAMED},
    f"{_OPTIMIZER}.optimizer.adam": {"amsgrad": only(False), **_NO_CLIP, **_NAMED},
    f"{_OPTIMIZER}.optimizer.adamw": {
        "amsgrad": only(False),
        "include_in_weight_decay": only(None),
        "gradient_clip_norm": only(0, advice="Use task.gradient_clip_norm"),
        **_NO_CLIP,
        **_NAMED,
    },
    f"{_OPTIMIZER}.learning_rate.constant": _NAMED,
    f"{_OPTIMIZER}.learning_rate.stepwise": {"offset": only(0), **_NAMED},
    f"{_OPTIMIZER}.learning_rate.exponential": _NAMED,
    f"{_OPTIMIZER}.learning_rate.cosine": _NAMED,
    f"{_OPTIMIZER}.warmup.linear": _NAMED,
}

MODEL_GARDEN_KEYS = {
    f"{section}.{name}": rule
    for section, rules in _BY_SECTION.items()
    for name, rule in rules.items()
}
