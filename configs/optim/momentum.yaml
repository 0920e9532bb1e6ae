_target_: fusezoo.optim.MergedMomentum
lr: 0.3
momentum: 0.9
nesterov: true
weight_decay: 0.0 # on matrices only
max_grad_norm: 1.0 # null: no clipping
