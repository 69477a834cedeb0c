# GCNN-13 of Dauphin et al. 2017 (Table 1), which they trained on Billion Word.
base: paper-recipe
model:
  embedding_width: 128
  cutoffs: [10000, 40000, 200000]
  sentence_level: true
  blocks:
    - {layers: [{kernel: 4, channels: 1268}]}
    - {repeat: 12, layers: [{kernel: 4, channels: 1268}, {kernel: 4, channels: 1268}]}
train: {batch_size: 8, window: 256}
