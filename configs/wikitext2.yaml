# WikiText-2 at word level in about 20 minutes on 2 cores, from the Hub unless --data.path names a copy.
base: ptb
data: {path: Salesforce/wikitext, subset: wikitext-2-v1, keep_empty_rows: true}
model: {width: 224, inner_width: 448, long_kernel: 256, dropout: 0.15, embedding_dropout: 0.2}
train: {max_epochs: 8, window: 512, softmax_samples: 2048}
