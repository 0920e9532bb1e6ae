# @package _global_
recipe: fusezoo.recipes.fermions.recipe.Fermions

task:
  particles: 4
  coupling: 0.25 # the pair potential is coupling * (xi - xj)^2 / 2

model:
  _target_: fusezoo.recipes.fermions.model.build
  depth: 1
  heads: 1
  width: 32
  determinants: 1 # one has the right nodes in one dimension

sampler:
  walkers: 256 # over all processes
  moves: 10 # Metropolis moves before each step, and between the final measurements
  burn_in: 100 # moves before the first step, and before the first final measurement
  measurements: 200 # of each walker, for the final energy

optim:
  lr: 0.06

schedule:
  final_fraction: 0.02

trainer:
  max_steps: 500
