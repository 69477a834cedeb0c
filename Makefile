PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test benchmark gpu gpu-tests gpu-large gpu-default gpu-sweep gpu-presets

demo: .venv/installed
	$(BIN)/python train.py --config demo --out runs/demo
	$(BIN)/python evaluate.py runs/demo
	$(BIN)/gcnn-lm generate runs/demo --prompt "The Congress" --max_tokens 80 --top_p 0.9 --seed 1
	$(BIN)/gcnn-lm report runs/demo --out runs/demo-report

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q --numprocesses 2 --dist loadgroup

# make benchmark FAIRSEQ=environment KENLM=folder BOOKS=folder PTB=folder WIKITEXT2=folder
benchmark: .venv/ready
	$(BIN)/python -m benchmarks.race "$(BOOKS)" --kenlm "$(KENLM)" --out runs/race
	$(BIN)/python -m benchmarks.uses runs/race/best-300 "$(BOOKS)"
	$(BIN)/python -m benchmarks.against_fairseq --fairseq "$(FAIRSEQ)" --ptb "$(PTB)" --wikitext2 "$(WIKITEXT2)"
	$(BIN)/python -m benchmarks.presets "$(BOOKS)" best-long
	$(BIN)/python -m benchmarks.presets "$(PTB)" ptb ptb-long
	$(BIN)/python -m benchmarks.presets "$(WIKITEXT2)" wikitext2
	$(BIN)/python -m benchmarks.variants --ptb "$(PTB)"
	$(BIN)/python -m benchmarks.scoring --ptb "$(PTB)"
	$(BIN)/python -m benchmarks.sweeps "$(BOOKS)"
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.memory "$(WIKITEXT2)/train.txt"

# These run in $(PYTHON)'s own environment, and need no network. DEVICE=cpu rehearses them at a small size.
# make gpu [WHEELS=folder] [BOOKS=folder] [PTB=folder] [WIKITEXT2=folder]
DEVICE ?= cuda
CARRIED := $(if $(WHEELS),.wheels/installed)
ON_GPU := $(if $(WHEELS),PYTHONPATH=.wheels) $(PYTHON) -m

gpu: gpu-tests gpu-large $(if $(BOOKS),gpu-default gpu-sweep) gpu-presets

gpu-tests: $(CARRIED)
	$(ON_GPU) pytest -q tests/test_gpu.py --device $(DEVICE)

gpu-large: $(CARRIED)
	$(ON_GPU) benchmarks.gpu --device $(DEVICE)

gpu-default gpu-sweep: $(CARRIED)
	$(ON_GPU) benchmarks.gpu_small $(@:gpu-%=%) "$(BOOKS)" --device $(DEVICE)

gpu-presets: $(CARRIED)
	$(if $(PTB),$(ON_GPU) benchmarks.presets "$(PTB)" ptb-large --device $(DEVICE) $(REHEARSAL))
	$(if $(WIKITEXT2),$(ON_GPU) benchmarks.presets "$(WIKITEXT2)" wikitext2-large --device $(DEVICE) $(REHEARSAL))
REHEARSAL = $(if $(filter cpu,$(DEVICE)),--max_steps 2)

.wheels/installed:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target .wheels "$(WHEELS)"/*.whl
	touch $@

# make wheels WHEELS=folder [FOR_PYTHON=3.12], on a machine with a network
FOR_PYTHON ?= 3.12
.PHONY: wheels
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(FOR_PYTHON) \
		--constraint constraints.txt --requirement benchmarks/carried.txt --dest "$(WHEELS)"

.venv/installed: pyproject.toml constraints.txt
	@echo "Downloading PyTorch and the other packages into .venv. This takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/ready: .venv/installed
	$(INSTALL) '.[dev]' --quiet
	touch $@
