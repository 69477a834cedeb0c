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

# make gpu [PTB=folder] [WIKITEXT2=folder]
gpu: .venv/ready
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu
	$(if $(PTB),$(BIN)/python -m benchmarks.presets "$(PTB)" ptb ptb-large --device cuda)
	$(if $(WIKITEXT2),$(BIN)/python -m benchmarks.presets "$(WIKITEXT2)" wikitext2-large --device cuda)

# make benchmark FAIRSEQ=environment PTB=folder WIKITEXT2=folder
benchmark: .venv/ready
	$(BIN)/python -m benchmarks.against_fairseq --fairseq "$(FAIRSEQ)" --ptb "$(PTB)" --wikitext2 "$(WIKITEXT2)"
	$(BIN)/python -m benchmarks.presets "$(PTB)" ptb ptb-long
	$(BIN)/python -m benchmarks.presets "$(WIKITEXT2)" wikitext2
	$(BIN)/python -m benchmarks.variants --ptb "$(PTB)"
	$(BIN)/python -m benchmarks.scoring --ptb "$(PTB)"
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.memory "$(WIKITEXT2)/train.txt"

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
