# For the W&B agent: `wandb sweep configs/wandb/gates.yaml`, then `wandb agent ID`.
# Its runs have equal width, not equal size; `gcnn-lm sweep` matches sizes and tests the differences.
method: grid
metric: {name: valid_perplexity, goal: minimize}
parameters:
  model.gate: {values: [glu, gtu, tanh, relu]}
  optim.lr: {values: [0.0015, 0.003, 0.006]}
  seed: {values: [1, 2, 3]}
command: ["${env}", gcnn-lm, train, --config, demo, --log.wandb, online, "${args}"]
