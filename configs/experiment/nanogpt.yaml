# @package _global_
# The setting that nanoGPT publishes for a CPU, with a validation loss of 1.88.
defaults:
  - gpt
  - override /data: shakespeare
  - override /optim: adamw
  - _self_

model:
  context: 64
  positions: learned
  init: gpt2
  bias: false
  tie_head: true

data:
  batch_size: 12

schedule:
  warmup_steps: 100
  final_fraction: 0.1

trainer:
  max_steps: 2000
  validate_every: 500
  checkpoint_every: 500
