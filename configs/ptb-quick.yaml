# Past the best validation perplexity of fairseq's fconv_lm in under 2 minutes on 2 cores, with short kernels like its own.
base: ptb
model: {width: 128, long_kernel: null, dropout: 0, embedding_dropout: 0}
optim: {weight_decay: 0.2}
train: {max_epochs: 2, batch_size: 16, window: 128, softmax_samples: 1280}
