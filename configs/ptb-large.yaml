# Penn Treebank within 5 minutes on one large GPU. It is ptb-long scaled up, and has not been tuned or run whole.
base: ptb-long
model: {width: 512, depth: 6, dropout: 0.35, embedding_dropout: 0.3}
optim: {lr: 0.002}
train: {max_epochs: 40, max_seconds: 200, softmax_samples: null}
