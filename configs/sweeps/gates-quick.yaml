# The paper's four main gates, in under 6 minutes on 2 cores.
base: study
settings:
  data: {vocab_size: 1024}
  train: {max_steps: 300, softmax_samples: null, valid_every: 50}
grid:
  model.gate: [glu, gtu, tanh, relu]
seeds: [1, 2, 3]
