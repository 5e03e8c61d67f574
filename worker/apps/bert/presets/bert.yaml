# Presets for `gradsum-bert train --config NAME`. To change them, copy this file and name the copy
# with --config-file. A key is a flag without its dashes, and a flag wins over it.

# One recipe for every layout: each GPU accumulates its share of the same global batch.
recipe: &recipe
  optimizer: lamb
  learning_rate: 0.006
  warmup_steps: 2000
  schedule: linear
  steps: 8600
  seq_len: 128
  global_batch: 65536
  long_seq_len: 512 # for the last tenth of the steps

base: &base
  <<: *recipe
  model: base

large: &large
  <<: *recipe
  model: large

# A step on few GPUs is long, so they save and measure after fewer steps. 4x8gpu is four machines
# of eight.
base_1gpu:
  train: {<<: *base, checkpoint_every: 25, held_out_every: 25}
base_2gpu:
  train: {<<: *base, checkpoint_every: 50, held_out_every: 50}
base_4gpu:
  train: {<<: *base, checkpoint_every: 100, held_out_every: 100}
base_8gpu:
  train: {<<: *base, checkpoint_every: 200, held_out_every: 200}
base_16gpu:
  train: {<<: *base, checkpoint_every: 400, held_out_every: 400}
base_2x8gpu:
  train: {<<: *base, checkpoint_every: 400, held_out_every: 400}
base_4x8gpu:
  train: {<<: *base, checkpoint_every: 800, held_out_every: 800}
base_8x8gpu:
  train: {<<: *base, checkpoint_every: 1000, held_out_every: 1000}
base_2x16gpu:
  train: {<<: *base, checkpoint_every: 800, held_out_every: 800}
base_4x16gpu:
  train: {<<: *base, checkpoint_every: 1000, held_out_every: 1000}
base_8x16gpu:
  train: {<<: *base, checkpoint_every: 1000, held_out_every: 1000}

large_1gpu:
  train: {<<: *large, checkpoint_every: 25, held_out_every: 25}
large_2gpu:
  train: {<<: *large, checkpoint_every: 50, held_out_every: 50}
large_4gpu:
  train: {<<: *large, checkpoint_every: 100, held_out_every: 100}
large_8gpu:
  train: {<<: *large, checkpoint_every: 200, held_out_every: 200}
large_16gpu:
  train: {<<: *large, checkpoint_every: 400, held_out_every: 400}
large_2x8gpu:
  train: {<<: *large, checkpoint_every: 400, held_out_every: 400}
large_4x8gpu:
  train: {<<: *large, checkpoint_every: 800, held_out_every: 800}
large_8x8gpu:
  train: {<<: *large, checkpoint_every: 1000, held_out_every: 1000}
large_2x16gpu:
  train: {<<: *large, checkpoint_every: 800, held_out_every: 800}
large_4x16gpu:
  train: {<<: *large, checkpoint_every: 1000, held_out_every: 1000}
large_8x16gpu:
  train: {<<: *large, checkpoint_every: 1000, held_out_every: 1000}
