# @package _global_
defaults:
  - /data: pydoc
  - _self_

recipe: fusezoo.recipes.gpt.recipe.LanguageModel

model:
  depth: 4
  heads: 4
  width: 128
  context: 128
  norm: layer # or rms
  positions: rotary # or learned
  init: torch # or gpt2
  bias: true
  tie_head: false
  dropout: 0.0 # on the embeddings and on each branch before its residual sum
  attention_dropout: 0.0

sample:
  length: 300
  temperature: 0.8
