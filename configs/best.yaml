# The lowest perplexity for a few minutes on 2 cores. docs/training.md has settings for other budgets and corpora.
data: {vocab_size: 4096}
model:
  kind: pool
  gate: swiglu
  width: 192
  inner_width: 256
  depth: 3
  kernel: 2
  ngrams: [131072]
  long_kernel: 128
  tie_embeddings: false
  tie_long_kernel: true
  dropout: 0
  embedding_dropout: 0
optim: {name: muon, lr: 0.01, embedding_lr_scale: 0.8, ngram_lr: 0.15, momentum: 0.8}
train: {max_epochs: 1, batch_size: 16, window: 256, softmax_samples: 1536, valid_every: 1000}
