layers: fused
seed: 0
compile: false
tensorboard: false
run_dir: finished/fermions
resume: false
overwrite: false
schedule:
  warmup_steps: 2
  final_fraction: 0.02
optim:
  _target_: fusezoo.optim.MergedMomentum
  lr: 0.01
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0
  max_grad_norm: 1.0
trainer:
  strategy: single
  accelerator: cpu
  devices: auto
  num_nodes: 1
  precision: 32-true
  deterministic: true
  max_steps: 18
  accumulate_grad_batches: 1
  validate_every: 6
  checkpoint_every: 100
  enable_progress_bar: false
recipe: fusezoo.recipes.fermions.recipe.Fermions
task:
  particles: 2
  coupling: 0.25
model:
  depth: 1
  heads: 1
  width: 8
  determinants: 1
sampler:
  walkers: 16
  moves: 2
  burn_in: 4
  measurements: 4
