"""Prints fairseq's sampling speed. Run by the peer's own Python: CHECKPOINT BINARISED_CORPUS TOKENS."""

import sys
import time

import torch
from fairseq import checkpoint_utils, search
from fairseq.sequence_generator import SequenceGenerator

checkpoint, corpus, tokens = sys.argv[1], sys.argv[2], int(sys.argv[3])
(model,), config, task = checkpoint_utils.load_model_ensemble_and_task([checkpoint], {"data": corpus})
model.prepare_for_inference_(config)
words = task.target_dictionary
generator = SequenceGenerator(
    [model], words, beam_size=1, min_len=tokens, max_len_b=tokens, search_strategy=search.Sampling(words)
)
prompt = {"net_input": {"src_tokens": torch.tensor([[words.eos()]]), "src_lengths": torch.tensor([1])}}
for _ in range(2):  # the first pass warms up
    start = time.perf_counter()
    sampled = generator.generate([model], prompt)[0][0]["tokens"]
print(len(sampled) / (time.perf_counter() - start))
