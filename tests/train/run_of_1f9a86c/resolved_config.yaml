out_dir: null
device: cpu
model:
  vocab_size: 16
  hidden_size: 8
  ffn_hidden_size: 8
  num_layers: 1
  num_heads: 2
  num_kv_heads: 1
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  init_std: 0.02
parallel:
  tp: 1
  sequence_parallel: true
  fsdp: false
  pipelined: false
  fp8_reduce_scatter: false
  timeout: 600.0
fp8:
  recipe: delayed
  format: auto
  power_of_two_scales: null
  high_precision_wgrad: false
  all_gather: false
  cache_quantized_input: false
  margin: 0
  amax_history_len: 4
  amax_compute_algo: max
  warm_start: true
data:
  path:
  - ids.npy
  format: auto
  val_fraction: 0.05
train:
  steps: 4
  seq_len: 8
  global_batch_size: 8
  micro_batch_size: 2
  dtype: auto
  seed: 0
optim:
  lr: 0.003
  warmup_steps: 2
  final_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  max_grad_norm: 1.0
  max_skipped_steps: 10
eval:
  every: 3
  batches: 1
checkpoint:
  every: 2
  keep: 2
log:
  every: 10
debug:
  config: null
