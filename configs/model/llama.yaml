_target_: fusezoo.recipes.llama.recipe.build
depth: 4
heads: 4
kv_heads: 2 # each is shared by heads / kv_heads queries
width: 128
mlp_width: 384
context: 128
gate: swiglu # or geglu
rotary_base: 10000.0
tie_head: false
attention_dropout: 0.0
