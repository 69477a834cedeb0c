# How a block joins its input, and the token memory of Wang et al.
base: study
arms:
  add: {model.residual: add}
  gated: {model.residual: gated}
  none: {model.residual: none, optim.lr: 0.002}
  token-memory: {model.token_memory: true, model.memory_period: 16}
seeds: [1, 2, 3]
