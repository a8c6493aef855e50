# Trains SmolLM2-135M-Instruct on a text for a few steps, in FP8, on two CPU cores. See docs/pretrained.md.
#   distfp8 train configs/train/smollm2.yaml data.path=book.txt out_dir=runs/smollm2
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct

parallel:
  tp: 3  # It has three key-value heads.

fp8:
  # The scales of a compressed-tensors export: one for each token, and for each row of a weight.
  recipe: rowwise
  power_of_two_scales: false

train:
  steps: 10
  seq_len: 96
  global_batch_size: 2

optim:
  lr: 1.0e-4
  warmup_steps: 2

eval:
  every: 5
  batches: 2

checkpoint:
  every: 10

log:
  every: 1

debug:
  config: none
