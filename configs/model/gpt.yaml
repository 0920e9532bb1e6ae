_target_: fusezoo.recipes.gpt.recipe.build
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
attention_masks: fused # or torch: fused layers then leave attention with dropout to torch
