# The defaults: a byte-level model that trains on two CPU cores. docs/training.md describes every key.
# parallel.tp is left out, so that a launcher can choose it.
model:
  vocab_size: 256
  hidden_size: 128
  ffn_hidden_size: 384
  num_layers: 2
  num_heads: 8
  num_kv_heads: 4

fp8:
  recipe: delayed

train:
  steps: 100
  seq_len: 64
  global_batch_size: 16
  micro_batch_size: 8

optim:
  lr: 3.0e-3
  warmup_steps: 10

eval:
  every: 50
  batches: 4
