# @package _global_
defaults:
  - /data: pydoc
  - /model: pretrained
  - override /optim: merged_adamw
  - _self_

recipe: fusezoo.recipes.language.task.LanguageModel

data:
  tokenizer: ${model.name}
  batch_size: 4
  val_tokens: 8192

optim:
  lr: 1e-4

schedule:
  warmup_steps: 10

trainer:
  max_steps: 100
  validate_every: 50
  checkpoint_every: 50

sample:
  length: 60
  temperature: 0.8
