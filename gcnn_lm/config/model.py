"""The settings that describe a model."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from gcnn_lm.config.fields import Section, identity, setting
from gcnn_lm.errors import UserError, unknown_name
from gcnn_lm.gates import GATES
from gcnn_lm.plugins import MIXERS, is_plugin

# Limits far above real use, so that a slip of the hand is refused at once.
MOST_LAYERS = 2000
MOST_CHANNELS = 1 << 17
MOST_POSITIONS = 1 << 20


@dataclass(frozen=True)
class LayerConfig(Section):
    prefix = "model.blocks: "
    kernel: int = setting(4, "kernel width", least=1, most=MOST_POSITIONS)
    channels: int = setting(256, "output channels", least=1, most=MOST_CHANNELS)
    dilation: int = setting(1, "distance between the kernel's taps", least=1, most=MOST_POSITIONS)


@dataclass(frozen=True)
class BlockConfig(Section):
    prefix = "model.blocks: "
    layers: list[LayerConfig] = field(default_factory=list)
    repeat: int = setting(1, "how many such blocks follow one another", least=1, most=MOST_LAYERS)

    def check(self) -> None:
        if not self.layers:
            raise UserError("model.blocks has a block with no layers. Write {layers: [{kernel: 4, channels: 256}]}.")


@dataclass(frozen=True)
class ModelConfig(Section):
    prefix = "model."
    kind: str = identity("conv", f"what mixes the positions: {', '.join(MIXERS)}, or package.module:Class")
    gate: str = identity("glu", f"{', '.join(GATES)}, or package.module:function")
    width: int = identity(256, "channels between blocks", least=1, most=MOST_CHANNELS)
    depth: int = identity(6, "number of blocks", least=1, most=MOST_LAYERS)
    kernel: int = identity(4, "kernel width", least=1, most=MOST_POSITIONS)
    dilations: list[int] | None = identity(None, "taken by the blocks in turn: [1,2,4]", least=1, most=MOST_POSITIONS)
    inner_width: int | None = identity(None, "channels that a mixer gives; unset: width", least=1, most=MOST_CHANNELS)
    embedding_width: int | None = identity(None, "unset: the width", least=1, most=MOST_CHANNELS)
    blocks: list[BlockConfig] | None = identity(None, "explicit blocks, in place of depth, kernel and dilations")
    feed_forward: float | None = identity(
        None, "a gated layer of so many times the width after each block", above=0, most=64
    )
    projection: bool = identity(True, "end each block with a linear map to the width")
    norm: Literal["rms", "none"] = identity("rms", "normalisation before each block and before the head")
    weight_norm: bool = identity(False, "weight normalisation in the blocks")
    residual: Literal["add", "gated", "none"] = identity("add", "how a block joins its branch and its input")
    residual_scale: float = identity(1.0, "factor on each residual sum", above=0)
    long_kernel: int | None = identity(
        None, "taps of a convolution from embedding to head", least=2, most=MOST_POSITIONS
    )
    tie_long_kernel: bool = identity(False, "the long kernel reads a full softmax's embeddings, not the input's")
    ngrams: list[int] | None = identity(
        None, "rows of hashed embeddings for bigrams, trigrams, ...: [65536]", least=1, most=1 << 26
    )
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
        if self.gate not in GATES and not is_plugin(self.gate):
            raise unknown_name("gate", self.gate, [*GATES, "package.module:function"])
        if self.kind not in MIXERS and not is_plugin(self.kind):
            raise unknown_name("model kind", self.kind, [*MIXERS, "package.module:Class"])
        if sum(block.repeat * len(block.layers) for block in self.blocks or []) > MOST_LAYERS:
            raise UserError(f"model.blocks must have at most {MOST_LAYERS} layers.")
        memory = self.token_memory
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
            "model.feed_forward needs model.projection, which takes its channels back to the width.": (
                self.feed_forward and not self.projection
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
    def plugins(self) -> list[str]:
        """The user's code that building this model would run."""
        return [name for name in (self.kind, self.gate) if is_plugin(name)]

    @property
    def unit_name(self) -> str:
        """What tables call the model: its gate or, for another kind than the paper's, that kind."""
        if self.kind == ModelConfig.kind:
            return self.gate
        return self.kind if self.gate == ModelConfig.gate else f"{self.kind} {self.gate}"


@dataclass(frozen=True)
class MixerSettings(ModelConfig):
    """What a mixer is given: the model's settings, its own layer's kernel and dilation, and the training window."""

    dilation: int = 1
    window: int = 128

    @classmethod
    def of(cls, model: ModelConfig, layer: LayerConfig, window: int) -> "MixerSettings":
        values: dict[str, Any] = vars(model) | {"kernel": layer.kernel, "dilation": layer.dilation, "window": window}
        return cls(**values)

    def check(self) -> None:
        """The model's settings have been checked."""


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
