# Penn Treebank in about 5 minutes on 2 cores. The Hub has no loadable copy, so pass --data.path.
base: best
data: {path: null, tokenizer: word, vocab_size: null}
model: {width: 160, inner_width: 320, ngrams: null, tie_embeddings: null, dropout: 0.1, embedding_dropout: 0.2}
optim: {lr: 0.008, embedding_lr_scale: 0.6, momentum: 0.85, weight_decay: 0.3}
train: {max_epochs: 6.5, batch_size: 8, valid_tokens: 16384}
