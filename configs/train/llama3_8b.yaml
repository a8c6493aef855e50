# The shape of Llama-3-8B, from random weights, laid out for 8 x 80 GB GPUs as TP=4 x DP=2. It has not been run.
#   distfp8 train --nproc 8 configs/train/llama3_8b.yaml data.path=tokens.npy
#
# A rank holds 2.0e9 parameters: 32 GB of fp32 weights, gradients and Adam moments, and 3.5 GB of cached
# FP8 weights. One sequence adds an estimated 15 GB of activations and logits.
model:
  vocab_size: 128256
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_layers: 32
  num_heads: 32
  num_kv_heads: 8
  rope_theta: 500000

parallel:
  tp: 4
  sequence_parallel: true

fp8:
  recipe: delayed

train:
  steps: 10000
  seq_len: 8192
  global_batch_size: 128
  micro_batch_size: 1

optim:
  lr: 3.0e-4
  warmup_steps: 500

checkpoint:
  every: 500

eval:
  every: 500
  batches: 2
