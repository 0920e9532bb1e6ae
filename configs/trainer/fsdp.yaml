defaults:
  - single
  - _self_

strategy: fsdp
