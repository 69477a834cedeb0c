# WikiText-2 at word level, from the Hub unless --data.path names a copy.
data: {path: Salesforce/wikitext, subset: wikitext-2-v1, keep_empty_rows: true, tokenizer: word}
model: {width: 192, depth: 4, long_kernel: 128, dropout: 0.0, embedding_dropout: 0.1}
optim: {embedding_lr_scale: 4, weight_decay: 0.15}
train: {max_epochs: 2, batch_size: 8, window: 256, softmax_samples: 2048, valid_every: 1000, valid_tokens: 16384}
