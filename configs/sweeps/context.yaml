# Perplexity against context, as in Dauphin et al.: receptive fields of 7 to 67 tokens at equal depth and size.
settings:
  model: {width: 256, depth: 6}
  train: {window: 160, valid_every: 200}
grid:
  model.kernel: [2, 3, 4, 6, 8, 12]
baseline: kernel=4
seeds: [1, 2, 3]
