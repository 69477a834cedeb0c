# GCNN-8 of Dauphin et al. 2017 (Table 1), which they trained on WikiText-103.
base: paper-recipe
model:
  embedding_width: 280
  cutoffs: [2000, 10000, 50000]
  blocks:
    - {repeat: 8, layers: [{kernel: 4, channels: 900}]}
