# GCNN-9 of Dauphin et al. 2017 (Table 1), which they trained on Billion Word.
base: paper-recipe
model:
  embedding_width: 128
  cutoffs: [4000, 40000, 200000]
  sentence_level: true
  blocks:
    - {layers: [{kernel: 4, channels: 807}]}
    - {repeat: 4, layers: [{kernel: 4, channels: 807}, {kernel: 4, channels: 807}]}
