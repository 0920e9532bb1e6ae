# Add other arguments of Lightning's Trainer with a plus: +trainer.limit_val_batches=2
strategy: single
accelerator: auto # a GPU when there is one
devices: auto # processes per node: 1 for single; else one per GPU, or 2 on a CPU
num_nodes: 1
precision: 32-true
deterministic: true
max_steps: 300
accumulate_grad_batches: 1 # splits the batch, which keeps its size
validate_every: 100
checkpoint_every: 100
enable_progress_bar: true
