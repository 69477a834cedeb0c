# Penn Treebank in about 20 minutes on 2 cores.
base: ptb
model: {width: 256, inner_width: 512, dropout: 0.25, embedding_dropout: 0.3}
optim: {lr: 0.006}
train: {max_epochs: 13, valid_every: 2000}
