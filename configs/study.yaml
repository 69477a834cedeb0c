# The base of the sweeps that suit 2 cores: about 30 seconds on one core with a vocabulary of 10,000.
model: {width: 64, depth: 6, dropout: 0, embedding_dropout: 0}
optim: {lr: 0.008}
train: {max_steps: 600, batch_size: 16, window: 64, softmax_samples: 768, valid_every: 100, valid_tokens: 4096}
