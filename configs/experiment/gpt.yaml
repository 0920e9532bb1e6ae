# @package _global_
defaults:
  - /data: pydoc
  - /model: gpt
  - _self_

recipe: fusezoo.recipes.gpt.recipe.LanguageModel

sample:
  length: 300
  temperature: 0.8
