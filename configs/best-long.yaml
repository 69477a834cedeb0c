# best at the size that suits one epoch of 20M tokens or more. 22.6M take 22 minutes on 2 cores.
base: best
model: {width: 192, inner_width: 384, ngrams: [131072]}
optim: {lr: 0.01, embedding_lr_scale: 0.8, weight_decay: 0.05}
