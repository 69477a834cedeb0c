# Penn Treebank within 20 minutes on 2 cores, with the paper's convolution.
base: ptb-quick
model: {width: 256, depth: 5, long_kernel: 128, dropout: 0.2, embedding_dropout: 0.2}
optim: {weight_decay: 0.3}
train: {max_epochs: 8, batch_size: 8, window: 256, softmax_samples: 2048}
