# @package _global_
defaults:
  - /data: pydoc
  - /model: llama
  - override /optim: merged_adamw
  - _self_

recipe: fusezoo.recipes.language.task.LanguageModel

sample:
  length: 300
  temperature: 0.8
