defaults:
  - momentum
  - _self_

_target_: torch.optim.SGD
