# The training recipe of Dauphin et al. 2017. docs/models.md says where the paper is silent and what is chosen here.
data: {tokenizer: word}
model:
  projection: false
  norm: none
  weight_norm: true
  residual_scale: 0.70710678
  tie_embeddings: false
  dropout: 0.2
  embedding_dropout: 0.2
optim: {name: nesterov, lr: 1.0, embedding_lr_scale: 1.0, momentum: 0.99, clip: 0.1, weight_decay: 5.0e-6}
train: {batch_size: 8, window: 128, softmax_samples: null, max_epochs: 3}
