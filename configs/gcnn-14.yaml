# GCNN-14 of Dauphin et al. 2017 (Table 1), which they trained on WikiText-103.
base: paper-recipe
model:
  embedding_width: 280
  cutoffs: [10000, 20000, 200000]
  blocks:
    - {repeat: 3, layers: [{kernel: 6, channels: 850}]}
    - {layers: [{kernel: 1, channels: 850}]}
    - {repeat: 4, layers: [{kernel: 5, channels: 850}]}
    - {layers: [{kernel: 1, channels: 850}]}
    - {repeat: 3, layers: [{kernel: 4, channels: 850}]}
    - {layers: [{kernel: 4, channels: 1024}]}
    - {layers: [{kernel: 4, channels: 2048}]}
