# Convolutional against recurrent gating, in the same residual blocks and at equal size. Each gets its own rate,
# and the depth that suits it: an LSTM needs no depth for context.
base: study
arms:
  glu: {model.kind: conv}
  lstm: {model.kind: lstm, model.depth: 2}
seeds: [1, 2, 3]
