format: 1
runtime:
  distribution_strategy: mirrored
  enable_xla: false
  mixed_precision_dtype: float32
  num_cpus: 1
  num_gpus: null
  num_tpus: null
  tpu: null
task:
  evaluation:
    top_k: 20
  gradient_clip_norm: 1.0
  losses:
    l2_weight_decay: 1e-05
  model:
    add_batch_norm: true
    agg_model:
      num_mixtures: 2
      type: moe
      use_input_context_gate: false
      use_output_context_gate: false
    cluster_size: 4
    context_gate_cluster_bottleneck_size: 0
    hidden_size: 3
    norm_epsilon: 0.001
    norm_momentum: 0.5
    pooling_method: swap
    use_context_gate_cluster_layer: false
  train_data:
    allow_unlabelled: false
    cycle_length: 8
    feature_names:
    - rgb
    - audio
    feature_sizes:
    - 6
    - 2
    global_batch_size: 4
    input_path: videos/*.tfrecord
    label_field: labels
    max_frames: 6
    num_classes: 5
    num_sample_frames: 2
    sample_random_frames: true
    shuffle_buffer_size: 256
  validation_data:
    allow_unlabelled: false
    cycle_length: 8
    feature_names:
    - rgb
    - audio
    feature_sizes:
    - 6
    - 2
    global_batch_size: 4
    input_path: videos/*.tfrecord
    label_field: labels
    max_frames: 6
    num_classes: 5
    num_sample_frames: null
    sample_random_frames: true
    shuffle_buffer_size: 256
trainer:
  accumulation_steps: 1
  best_checkpoint_eval_metric: loss
  best_checkpoint_export_subdir: best
  best_checkpoint_metric_comp: null
  checkpoint_interval: 500
  continuous_eval_timeout: 3600.0
  max_to_keep: 5
  optimizer_config:
    learning_rate:
      constant:
        learning_rate: 0.1
      cosine:
        alpha: 0.0
        decay_steps: 1000
        initial_learning_rate: 0.1
        offset: 0
      exponential:
        decay_rate: 0.95
        decay_steps: 5695
        initial_learning_rate: 0.03
        offset: 0
        staircase: false
      stepwise:
        boundaries: []
        values:
        - 0.1
      type: exponential
    optimizer:
      adam:
        beta_1: 0.9
        beta_2: 0.999
        epsilon: 0.001
      sgd:
        momentum: 0.0
        nesterov: false
      type: adam
    warmup:
      linear:
        warmup_learning_rate: 0.0
        warmup_steps: 500
      type: null
  seed: 0
  steps_per_loop: 20
  summary_interval: 500
  train_steps: 3
  validation_interval: 500
  validation_steps: -1
