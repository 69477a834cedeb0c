# Past the best validation perplexity of fairseq's fconv_lm (123.0), as soon as possible.
base: ptb
model: {dropout: 0, embedding_dropout: 0}
optim: {weight_decay: 0.2}
train: {max_epochs: 1.4, batch_size: 16, window: 64, softmax_samples: 896}
