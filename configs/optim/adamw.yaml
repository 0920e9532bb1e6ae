_target_: torch.optim.AdamW
lr: 1e-3
betas: [0.9, 0.99]
eps: 1e-8
weight_decay: 0.1 # on matrices only
max_grad_norm: 1.0 # null: no clipping
