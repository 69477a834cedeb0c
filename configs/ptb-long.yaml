# Penn Treebank within 20 minutes on 2 cores.
base: ptb
model: {width: 256, depth: 5, dropout: 0.2, embedding_dropout: 0.2}
train: {max_epochs: 8, softmax_samples: 2048}
