"""Every setting of a run."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal

from gcnn_lm.config.fields import Section, setting
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.gates import GATES

BUILTIN_CORPUS = "builtin"
TRAINED_TOKENIZERS = ("word", "bpe", "byte")
BUDGETS = ("train.max_steps", "train.max_epochs", "train.max_seconds")
Precision = Literal["auto", "bf16", "fp32"]

identity = partial(setting, identity=True)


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
    tokenizer: str = setting("bpe", "word, bpe, byte, a tokenizer.json or a Hugging Face name")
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
class LayerConfig(Section):
    prefix = "model.blocks: "
    kernel: int = setting(4, "kernel width", least=1)
    channels: int = setting(256, "output channels", least=1)
    dilation: int = setting(1, "distance between the kernel's taps", least=1)


@dataclass(frozen=True)
class BlockConfig(Section):
    prefix = "model.blocks: "
    layers: list[LayerConfig] = field(default_factory=list)
    repeat: int = setting(1, "how many such blocks follow one another", least=1)

    def check(self) -> None:
        if not self.layers:
            raise UserError("model.blocks has a block with no layers. Write {layers: [{kernel: 4, channels: 256}]}.")


@dataclass(frozen=True)
class ModelConfig(Section):
    prefix = "model."
    kind: Literal["conv", "lstm"] = identity("conv", "what mixes the positions in a block")
    gate: str = identity("glu", f"one of {', '.join(GATES)}")
    width: int = identity(256, "channels between blocks", least=1)
    depth: int = identity(6, "number of blocks", least=1)
    kernel: int = identity(4, "kernel width", least=1)
    dilations: list[int] | None = identity(None, "dilations that the blocks take in turn, such as [1,2,4]", least=1)
    inner_width: int | None = identity(None, "channels after the gate, or LSTM units; unset: the width", least=1)
    embedding_width: int | None = identity(None, "unset: the width", least=1)
    blocks: list[BlockConfig] | None = identity(None, "explicit blocks, in place of depth, kernel and dilations")
    projection: bool = identity(True, "end each block with a linear map to the width")
    norm: Literal["rms", "none"] = identity("rms", "normalisation before each block and before the head")
    weight_norm: bool = identity(False, "weight normalisation in the blocks")
    residual: Literal["add", "gated", "none"] = identity("add", "how a block joins its branch and its input")
    residual_scale: float = identity(1.0, "factor on each residual sum", above=0)
    long_kernel: int | None = identity(None, "taps of a depthwise convolution from embedding to head", least=2)
    token_memory: bool = identity(False, "blend each embedding with the token's output in an earlier period")
    memory_period: int = identity(32, "tokens in a period of the token memory", least=1)
    sentence_level: bool = identity(False, "no context across lines")
    head: Literal["auto", "full", "adaptive"] = identity("auto", "softmax; auto is adaptive above 60,000 tokens")
    cutoffs: list[int] | None = identity(None, "of the adaptive softmax; unset: [10000,40000,200000]", least=1)
    tie_embeddings: bool | None = identity(None, "share input and output embeddings; unset: with a full softmax")
    dropout: float = identity(0.1, "dropout after each gate", least=0, below=1)
    embedding_dropout: float = identity(0.1, "dropout on the embeddings", least=0, below=1)

    def __post_init__(self) -> None:
        if self.blocks:
            object.__setattr__(self, "blocks", [_from_data(BlockConfig, block) for block in self.blocks])
        super().__post_init__()

    def check(self) -> None:
        if self.gate not in GATES:
            raise unknown_name("gate", self.gate, GATES)
        lstm, memory = self.kind == "lstm", self.token_memory
        default_shape = (ModelConfig.depth, ModelConfig.kernel)
        refusals = {
            "model.blocks is empty. List at least one block, or leave it unset.": self.blocks == [],
            f"model.cutoffs must rise strictly, and {self.cutoffs} does not.": (
                self.cutoffs is not None and self.cutoffs != sorted(set(self.cutoffs))
            ),
            "model.cutoffs has no effect on a full softmax. Unset it, or use --model.head adaptive.": (
                self.cutoffs and self.head == "full"
            ),
            "an adaptive softmax has narrower tails than the embedding, so model.tie_embeddings cannot be true.": (
                self.tie_embeddings and (self.head == "adaptive" or self.cutoffs)
            ),
            "model.blocks gives every layer's shape: unset model.depth, kernel, inner_width and dilations.": (
                self.blocks and (self.inner_width or self.dilations or (self.depth, self.kernel) != default_shape)
            ),
            "model.blocks describes convolutions. Size an LSTM with model.depth and model.inner_width.": (
                lstm and self.blocks
            ),
            "an LSTM has its own gates and no weight normalisation: unset model.gate and model.weight_norm.": (
                lstm and (self.gate != "glu" or self.weight_norm)
            ),
            "model.token_memory reaches across lines, which model.sentence_level forbids. Choose one.": (
                memory and self.sentence_level
            ),
            f"model.token_memory blends the last layer ({self.output_width} wide) with the embedding "
            f"({self.input_width} wide). Make them equal.": memory and self.output_width != self.input_width,
        }
        for message, refused in refusals.items():
            if refused:
                raise UserError(message)

    @property
    def stack(self) -> list[list[LayerConfig]]:
        """The layers of each block, whichever way they were described."""
        if self.blocks:
            return [block.layers for block in self.blocks for _ in range(block.repeat)]
        dilations, channels = self.dilations or [1], self.inner_width or self.width
        return [[LayerConfig(self.kernel, channels, dilations[i % len(dilations)])] for i in range(self.depth)]

    @property
    def input_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def output_width(self) -> int:
        return self.width if self.projection else self.stack[-1][-1].channels

    @property
    def receptive_field(self) -> int | None:
        """How many tokens one prediction can see; None where the stack sets no limit."""
        if self.kind == "lstm" or self.token_memory:
            return None
        reach = sum((layer.kernel - 1) * layer.dilation for block in self.stack for layer in block)
        return max(1 + reach, self.long_kernel or 1)

    @property
    def context_to_train(self) -> int:
        """What a training window must leave room for. A model with no receptive field may still have a long kernel."""
        return self.receptive_field or self.long_kernel or 0

    @property
    def unit_name(self) -> str:
        return "lstm" if self.kind == "lstm" else self.gate


def _from_data(kind: type[BlockConfig] | type[LayerConfig], data: Any) -> Any:
    """A block or a layer from the plain data that files and flags give."""
    if isinstance(data, kind):
        return data
    known = [declared.name for declared in fields(kind)]
    if not isinstance(data, dict):
        raise UserError(f"model.blocks: expected an entry with {', '.join(known)}, not {data!r}.")
    for name, value in data.items():
        if name not in known:
            raise unknown_name("key of model.blocks", str(name), known)
        if type(value) is not (list if name == "layers" else int):
            raise UserError(f"model.blocks: {name} must be a {'list' if name == 'layers' else 'whole number'}.")
    if "layers" in data:
        data = data | {"layers": [_from_data(LayerConfig, layer) for layer in data["layers"]]}
    return kind(**data)


@dataclass(frozen=True)
class OptimConfig(Section):
    prefix = "optim."
    name: Literal["adamw", "nesterov"] = identity("adamw", "the optimiser")
    lr: float = identity(0.003, "peak learning rate of the blocks", above=0)
    embedding_lr_scale: float = identity(2.5, "factor on the rate of everything outside the blocks", above=0)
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
    window: int = identity(128, "tokens in a window", least=1)
    softmax_samples: int | None = identity(2048, "tokens that a step samples of a full softmax; null: all", least=2)
    micro_batch_size: int | None = setting(None, "windows that a rank holds at once; unset: its whole share", least=1)
    precision: Precision = setting("auto", "auto is bf16 where the hardware has it natively")
    devices: int | Literal["auto", "cpu", "cuda"] = setting("auto", "auto, cpu, cuda or a number of ranks")
    threads: int | None = setting(None, "CPU threads for each rank; unset: its share of the cores", least=1)
    compile: bool | None = setting(None, "use torch.compile; unset: on a GPU")
    valid_every: int = setting(500, "steps between validations", least=1)
    valid_tokens: int = setting(32_768, "validation during training reads this many tokens", least=1)
    checkpoint_seconds: float = setting(120.0, "seconds between checkpoints", least=0)

    def check(self) -> None:
        if not (self.max_steps or self.max_epochs or self.max_seconds):
            raise UserError(f"the run has no budget. Set one of {', '.join(BUDGETS)}.")
        if isinstance(self.devices, int) and self.devices < 1:
            raise UserError(f"train.devices must be at least 1, not {self.devices}.")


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
