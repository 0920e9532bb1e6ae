defaults:
  - _self_
  - optim: momentum
  - trainer: single
  - callbacks: null
  - loggers: null
  - experiment: gpt
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

layers: fused # or stock
seed: 0
compile: false
tensorboard: false

run_dir: runs/${now:%Y-%m-%d_%H-%M-%S}
resume: false # true, or auto to start the run if there is none
overwrite: false

# Of Lightning or your own, each under a name: +callbacks.NAME._target_=CLASS
callbacks: {}
loggers: {}

schedule:
  warmup_steps: 30
  final_fraction: 0.1 # of optim.lr, reached by cosine decay at the last step

# The recipe writes the run folder itself, once it knows that the folder is free.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${run_dir}
    subdir: .
  job:
    name: fusezoo-train
  help:
    header: |
      Trains a model on stock PyTorch or on fusezoo's layers and optimizer.

        fusezoo-train data.path=book.txt trainer.max_steps=1000 run_dir=runs/book
        fusezoo-train run_dir=runs/book resume=true
        fusezoo-train experiment=finetune data.path=notes.jsonl callbacks=early_stopping
        fusezoo-train --multirun layers=stock,fused seed=0,1,2 run_dir=runs/sweep
