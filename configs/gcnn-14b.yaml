# GCNN-14B of Dauphin et al. 2017 (Table 1), which they trained on Billion Word.
base: paper-recipe
model:
  embedding_width: 128
  cutoffs: [10000, 40000, 200000]
  sentence_level: true
  blocks:
    - {layers: [{kernel: 5, channels: 512}]}
    - {repeat: 3, layers: [{kernel: 1, channels: 128}, {kernel: 5, channels: 128}, {kernel: 1, channels: 512}]}
    - {repeat: 3, layers: [{kernel: 1, channels: 512}, {kernel: 5, channels: 512}, {kernel: 1, channels: 1024}]}
    - {repeat: 6, layers: [{kernel: 1, channels: 1024}, {kernel: 5, channels: 1024}, {kernel: 1, channels: 2048}]}
    - {layers: [{kernel: 1, channels: 1024}, {kernel: 5, channels: 1024}, {kernel: 1, channels: 4096}]}
