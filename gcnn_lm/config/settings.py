"""The settings of a run, apart from its model's."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gcnn_lm.config.fields import Section, identity, setting
from gcnn_lm.config.model import MOST_POSITIONS, ModelConfig
from gcnn_lm.errors import UserError

BUILTIN_CORPUS = "builtin"
TRAINED_TOKENIZERS = ("word", "bpe", "byte")
BUDGETS = ("train.max_steps", "train.max_epochs", "train.max_seconds")
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Device = Literal["auto", "cpu", "cuda", "mps"]

MOST_TOKENS_PER_STEP = 1 << 26  # far above real use


@dataclass(frozen=True)
class DataConfig(Section):
    """None of these is part of a run's identity: the hashes of the prepared corpus stand for them."""

    prefix = "data."
    path: str | None = setting(BUILTIN_CORPUS, "a file, a folder or a Hugging Face dataset name")
    subset: str | None = setting(None, "the subset of a Hugging Face dataset")
    revision: str | None = setting(None, "the revision of a Hugging Face dataset")
    train: str | None = setting(None, "the training file or folder, named outright")
    valid: str | None = setting(None, "the validation file or folder, named outright")
    test: str | None = setting(None, "the test file or folder, named outright")
    column: str | None = setting(None, "the column of a table that holds the text")
    encoding: str = setting("utf-8", "the encoding of local files")
    keep_empty_rows: bool = setting(False, "read a table's empty rows as blank lines")
    max_tokens: int | None = setting(None, "use only this many training tokens; it ends any stream", least=1)
    tokenizer: str = setting("bpe", "word, bpe, byte, a tokenizer.json, a SentencePiece .model or a Hugging Face name")
    vocab_size: int | None = setting(None, "the largest vocabulary; unset: 8192 for bpe, no limit for word", least=3)
    min_count: int | None = setting(None, "the fewest occurrences for a word or merge to be kept", least=1)
    vocab: str | None = setting(None, "a fixed lexicon for the word tokenizer, a word on each line")
    cache: str | None = setting(None, "where prepared corpora go; unset: $GCNN_LM_CACHE or ~/.cache/gcnn-lm")
    rules: Literal[1, 2] = setting(2, "the version of the rules that split the text; a stored run keeps its own")

    def check(self) -> None:
        if self.vocab and self.tokenizer != "word":
            raise UserError("data.vocab is a list of words: add --data.tokenizer word.")
        if self.tokenizer == "bpe" and self.vocab_size and not 257 <= self.vocab_size <= 10_000_000:
            raise UserError("data.vocab_size for bpe must be from 257 (the bytes and the end token) to 10,000,000.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding '{self.encoding}' is unknown. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True)
class OptimConfig(Section):
    prefix = "optim."
    name: Literal["adamw", "nesterov", "muon"] = identity(
        "adamw", "muon is for the blocks' matrices, with AdamW beside it"
    )
    lr: float = identity(0.003, "peak learning rate of the blocks", above=0)
    embedding_lr_scale: float = identity(2.5, "factor on the rate of everything outside the blocks", above=0)
    ngram_lr: float = identity(0.3, "peak learning rate of model.ngrams", above=0)
    momentum: float = identity(0.9, "Nesterov's momentum, or AdamW's first beta", above=0, below=1)
    weight_decay: float = identity(0.1, "on the blocks' matrices; embeddings get twice as much", least=0)
    clip: float | None = identity(1.0, "largest gradient norm; null for no clipping", above=0)
    warmup_steps: int = identity(20, "steps over which the rate rises", least=0)
    decay_share: float = identity(0.7, "last share of the budget, over which the rate falls to zero", least=0, most=1)


@dataclass(frozen=True)
class TrainConfig(Section):
    prefix = "train."
    max_steps: int | None = setting(20_000, "budget in steps", least=1)
    max_epochs: float | None = setting(3.0, "budget in passes over the training split", above=0)
    max_seconds: float | None = setting(None, "budget in training seconds", above=0)
    batch_size: int = identity(16, "windows in a step, over all ranks", least=1)
    window: int = identity(128, "tokens in a window", least=1, most=MOST_POSITIONS)
    softmax_samples: int | None = identity(2048, "tokens that a step samples of a full softmax; null: all", least=2)
    micro_batch_size: int | None = setting(None, "windows that a rank holds at once; unset: its whole share", least=1)
    precision: Precision = setting("auto", "auto is bf16 where it is native, fp16 on other GPUs, or else fp32")
    devices: int | Device = setting("auto", "auto, cpu, cuda, mps or a number of ranks")
    threads: int | None = setting(None, "CPU threads for each rank; unset: its share of the cores", least=1, most=4096)
    compile: bool | None = setting(None, "use torch.compile; unset: on an NVIDIA GPU, if it works there")
    valid_every: int = setting(500, "steps between validations", least=1)
    valid_tokens: int = setting(32_768, "the size of the sample on which training validates", least=1)
    checkpoint_seconds: float = setting(120.0, "seconds between checkpoints", least=0)

    def check(self) -> None:
        if not (self.max_steps or self.max_epochs or self.max_seconds):
            raise UserError(f"the run has no budget. Set one of {', '.join(BUDGETS)}.")
        if isinstance(self.devices, int) and not 1 <= self.devices <= 256:
            raise UserError(f"train.devices must be at least 1 and at most 256, not {self.devices}.")
        if self.tokens_per_step > MOST_TOKENS_PER_STEP:
            raise UserError(f"train.batch_size times train.window must be at most {MOST_TOKENS_PER_STEP:,} tokens.")

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.window

    def micro_batches(self, ranks: int) -> int:
        """How many of them each rank takes in a step."""
        micro = self.micro_batch_size or 1
        if self.batch_size % (ranks * micro):
            parts = f"{ranks} ranks" if micro == 1 else f"{ranks} rank(s) with micro-batches of {micro}"
            raise UserError(
                f"train.batch_size {self.batch_size} does not divide among {parts}. Use a multiple of {ranks * micro}."
            )
        return self.batch_size // (ranks * micro) if self.micro_batch_size else 1


@dataclass(frozen=True)
class LogConfig(Section):
    prefix = "log."
    every: int = setting(20, "steps between lines of metrics.jsonl", least=1)
    diagnostics_every: int = setting(250, "steps between gradient diagnostics", least=1)
    wandb: Literal["disabled", "online", "offline"] = setting("disabled", "Weights & Biases")
    wandb_project: str = setting("gcnn-lm", "the Weights & Biases project")
    wandb_group: str | None = setting(None, "the Weights & Biases group")
    tensorboard: bool = setting(False, "write TensorBoard events to the run folder")


@dataclass(frozen=True)
class Config(Section):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    log: LogConfig = field(default_factory=LogConfig)
    seed: int = identity(0, "of the initial weights, the data order and the dropout", least=0, below=2**32)
    out: str | None = setting(None, "the output folder; unset: one under runs/, named after the settings")
    init_from: str | None = setting(None, "start from this run's weights and tokenizer")

    def check(self) -> None:
        if self.model.token_memory and self.model.memory_period >= self.train.window:
            raise UserError("model.memory_period must be shorter than train.window, or no period has an earlier one.")

    def identity(self) -> dict[str, Any]:
        values = self.flat()
        return {name: values[name] for name, declared, _ in self.leaves() if declared.metadata["identity"]}

    def budget(self) -> dict[str, float | None]:
        values = self.flat()
        return {name: values[name] for name in BUDGETS}
