# Past the best validation perplexity of fairseq's fconv_lm in under 2 minutes on 2 cores, with short kernels like its own.
data: {path: null, tokenizer: word}
model: {width: 128, depth: 4, dropout: 0, embedding_dropout: 0}
optim: {embedding_lr_scale: 4, weight_decay: 0.2}
train: {max_epochs: 2, softmax_samples: 1280, valid_every: 1000, valid_tokens: 16384}
