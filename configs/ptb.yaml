# Penn Treebank within 5 minutes on 2 cores. The Hub has no loadable copy, so pass --data.path.
data: {path: null, tokenizer: word}
model: {width: 192, depth: 4, long_kernel: 128, dropout: 0.1, embedding_dropout: 0.1}
optim: {embedding_lr_scale: 4, weight_decay: 0.3}
train: {max_epochs: 4, batch_size: 8, window: 256, softmax_samples: 1536, valid_every: 1000, valid_tokens: 16384}
