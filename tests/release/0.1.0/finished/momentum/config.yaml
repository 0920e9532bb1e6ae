layers: fused
seed: 0
compile: false
tensorboard: false
run_dir: finished/momentum
resume: false
overwrite: false
schedule:
  warmup_steps: 2
  final_fraction: 0.1
optim:
  _target_: fusezoo.optim.MergedMomentum
  lr: 0.3
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0
  max_grad_norm: 1.0
trainer:
  strategy: single
  accelerator: cpu
  devices: auto
  num_nodes: 1
  precision: 32-true
  deterministic: true
  max_steps: 18
  accumulate_grad_batches: 1
  validate_every: 6
  checkpoint_every: 100
  enable_progress_bar: false
data:
  path: text.txt
  encoding: null
  url: null
  sha256: null
  batch_size: 4
  val_fraction: 0.1
  val_tokens: 64
recipe: fusezoo.recipes.gpt.recipe.LanguageModel
model:
  depth: 1
  heads: 2
  width: 8
  context: 8
  norm: layer
  positions: rotary
  init: torch
  bias: true
  tie_head: false
  dropout: 0.0
  attention_dropout: 0.0
sample:
  length: 8
  temperature: 0.8
