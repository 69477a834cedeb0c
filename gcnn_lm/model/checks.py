"""What a new model must pass before it trains: no setting of it is idle, and a plug-in keeps the contract."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from gcnn_lm.config.model import MixerSettings, ModelConfig
from gcnn_lm.errors import UserError
from gcnn_lm.model.mixers import MIXER_SETTINGS, build_mixer, find_mixer, settings_used, takes
from gcnn_lm.model.state import map_tensors

ROWS, POSITIONS = 3, 70  # odd sizes, which a plug-in is unlikely to assume
CUTS = [1, 2, 19, 64]


def refuse_idle_settings(config: ModelConfig) -> None:
    has_own_widths = config.embedding_width and (config.blocks or config.inner_width) and not config.projection
    unused = set(MIXER_SETTINGS) - {*settings_used(config.kind), *(["gate"] if config.feed_forward else [])}
    reasons = {
        **dict.fromkeys(sorted(unused), f"with model.kind {config.kind}"),
        "residual_scale": config.residual != "add" and f"with model.residual {config.residual}",
        "memory_period": not config.token_memory and "without model.token_memory",
        "width": has_own_widths and "where the embedding and each layer have widths of their own",
    }
    for name, reason in reasons.items():
        if reason and getattr(config, name) != getattr(ModelConfig, name):
            raise UserError(f"model.{name} has no effect {reason}. Unset it.")


def probe_plugins(config: ModelConfig) -> None:
    """Runs one mixer with random weights: a zero weight would hide a leak."""
    if not config.plugins:
        return
    name = " with ".join(f"'{plugin}'" for plugin in config.plugins)
    _check_signatures(find_mixer(config.kind), config)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            layer = config.stack[0][0]
            mixer = build_mixer(config.input_width, layer.channels, MixerSettings.of(config, layer, POSITIONS // 2))
            for parameter in mixer.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.5 / math.prod(parameter.shape[1:]) ** 0.5)
            fault = _fault(mixer, torch.randn(ROWS, POSITIONS, config.input_width), layer.channels, config)
    except UserError:
        raise
    except Exception as error:  # the user's code may raise anything
        fault = f"fails on a trial input: {type(error).__name__}: {error}"
    if fault:
        raise UserError(f"the plug-in {name} {fault}")


def _check_signatures(mixer: Any, config: ModelConfig) -> None:
    settings = {"settings": None} if takes(mixer, "settings") else {}
    try:
        inspect.signature(mixer).bind("inputs", "outputs", **settings)
        inspect.signature(mixer.forward).bind("self", "x", "past")
    except TypeError as error:
        raise UserError(
            f"model.kind '{config.kind}' has the wrong signature ({error}). It is built as Class(inputs, outputs) and "
            "called as forward(x, past); it may also take settings and line_position=None."
        ) from error
    if config.sentence_level and not takes(mixer.forward, "line_position"):
        raise UserError(f"model.sentence_level needs a line_position argument, which '{config.kind}' does not take.")


def _fault(mixer: nn.Module, x: Tensor, outputs: int, config: ModelConfig) -> str | None:
    def run(x: Tensor, past: Any = None, **lines: Tensor) -> Any:
        torch.default_generator.manual_seed(1)  # the same dropout each time
        return mixer(x, past, **lines)

    if not (isinstance(result := run(x), tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        return "must return (y, past)."
    y, past = result
    if y.shape != (*x.shape[:2], outputs):
        return f"gives the wrong output shape, {[*y.shape]}. (batch, time, outputs) is {[*x.shape[:2], outputs]}."
    if not (past is None or isinstance(past, tuple)) or not all(part.shape[:1] == (ROWS,) for part in past or ()):
        return "must return its past as a tuple of tensors, each with the batch first."
    if not y.isfinite().all():
        return "gives values that are not finite."
    for cut in CUTS:  # in training mode, where a norm over the batch would leak
        if _differ(run(torch.cat([x[:, :cut], torch.randn_like(x[:, cut:])], dim=1))[0][:, :cut], y[:, :cut]):
            return f"sees the future: its outputs before position {cut} change with the inputs after them."
    mixer.eval()
    whole, parts, past = run(x)[0], [], None
    for chunk in x.tensor_split(CUTS, dim=1):
        part, past = run(chunk, map_tensors(torch.clone, past))
        parts.append(part)
    if _differ(torch.cat(parts, dim=1), whole):
        return "gives other outputs in chunks than in one pass. Its past must hold all that it needs of earlier inputs."
    if _differ(run(x[1:2])[0], whole[1:2]):
        return "mixes the rows of a batch, which hold unrelated text."
    if config.sentence_level:
        position = torch.cat([torch.arange(20), torch.arange(POSITIONS - 20)]).expand(ROWS, -1)
        if _differ(run(x, line_position=position)[0][:, 20:], run(x[:, 20:], line_position=position[:, 20:])[0]):
            return "sees across the start of a line, which model.sentence_level forbids."
    return None


def _differ(found: Tensor, expected: Tensor) -> bool:
    return not (found - expected).abs().max() <= 1e-4 * expected.abs().max()
