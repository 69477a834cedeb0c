# Penn Treebank within 5 minutes on one large GPU. It is ptb-long scaled up, and has not been tuned or run whole.
base: ptb-long
model: {width: 512, inner_width: 1024, depth: 4, dropout: 0.4, embedding_dropout: 0.4}
optim: {lr: 0.005, weight_decay: 0.5}
train: {max_epochs: 40, max_seconds: 200, batch_size: 16, softmax_samples: null}
