# Past the best validation perplexity of fairseq's fconv_lm (123.0), in under 2 minutes on 2 cores.
base: ptb
model: {width: 128, dropout: 0, embedding_dropout: 0}
optim: {weight_decay: 0.2}
train: {max_epochs: 2, softmax_samples: 1280}
