# Every gate, sized for a GPU.
settings:
  model: {width: 512, depth: 8}
  optim: {lr: 0.002, warmup_steps: 100}
  train: {batch_size: 64, window: 128, max_epochs: 5, max_steps: 20000, valid_every: 100, softmax_samples: null}
grid:
  model.gate: [glu, gtu, tanh, relu, bilinear, linear, reglu, geglu, swiglu]
seeds: [1, 2, 3, 4, 5]
