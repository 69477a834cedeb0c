# Which gate at which depth, in today's block and in plain layers. It wants a corpus of over 2.5M tokens.
settings:
  data: {vocab_size: 4096}
  model: {width: 64, kernel: 3, dropout: 0, embedding_dropout: 0}
  optim: {warmup_steps: 50}
  train: {max_steps: 1600, batch_size: 16, window: 96, softmax_samples: 768, valid_every: 200, valid_tokens: 8192}
  log: {diagnostics_every: 100}
arms:
  residual: {optim.lr: 0.004}
  plain: {model.residual: none, model.norm: none, optim.lr: 0.002}
grid:
  model.gate: [glu, gtu, tanh, relu]
  model.depth: [2, 6, 18]
match_within: [model.depth]
seeds: [1, 2, 3]
