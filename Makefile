PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu benchmark

demo: .venv/ready
	$(BIN)/python train.py --config demo --out runs/demo
	$(BIN)/python evaluate.py runs/demo
	$(BIN)/gcnn-lm generate runs/demo --prompt "The Congress" --max_tokens 80 --top_p 0.9 --seed 1

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q --numprocesses 2 --dist loadgroup

gpu: .venv/ready
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu

# make benchmark FAIRSEQ=environment PTB=folder WIKITEXT2=folder
benchmark: .venv/ready
	$(BIN)/python -m benchmarks.against_fairseq --fairseq "$(FAIRSEQ)" --ptb "$(PTB)" --wikitext2 "$(WIKITEXT2)"
	$(BIN)/python -m benchmarks.scoring --ptb "$(PTB)"

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
