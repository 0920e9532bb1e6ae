wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: fusezoo
