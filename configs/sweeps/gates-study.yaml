# The four main gates with twice the training of gates-quick.
base: study
grid:
  model.gate: [glu, gtu, tanh, relu]
seeds: [1, 2, 3, 4]
