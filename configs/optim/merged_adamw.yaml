defaults:
  - adamw
  - _self_

_target_: fusezoo.optim.MergedAdamW
master_weights: true # float32 copies of 16-bit weights
stochastic_rounding: false # for bf16-true, with master_weights=false
