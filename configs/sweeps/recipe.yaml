# The paper's recipe with and without weight normalisation and clipping.
base: paper-recipe
settings:
  model: {width: 64, depth: 4, dropout: 0, embedding_dropout: 0}
  optim: {lr: 2}
  train: {max_steps: 600, batch_size: 16, window: 64, softmax_samples: 768, valid_every: 100, valid_tokens: 4096}
arms:
  both: {}
  no-weight-norm: {model.weight_norm: false}
  no-clipping: {optim.clip: null}
  neither: {model.weight_norm: false, optim.clip: null}
seeds: [1, 2, 3]
