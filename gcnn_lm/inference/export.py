"""Writes a model as ONNX. One step is traced from the model's own forward pass, and scoring is a Scan over it."""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gcnn_lm.errors import UserError, needing_extra
from gcnn_lm.files import replacing, to_json, write_text
from gcnn_lm.inference.scoring import Line, LineScorer
from gcnn_lm.inference.trained import TrainedModel
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.state import State, map_tensors

with needing_extra("onnx"):
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401 (torch's exporter needs it)
    from onnxruntime import quantization

    from gcnn_lm.inference.onnx_scan import scoring_model

FILES = ("score.onnx", "step.onnx", "tokenizer.json")
MOST_BYTES = 2**31 - 2**24  # in one protobuf file
OPSET = 18


class _Step(nn.Module):
    """(token, *state) to (log-probabilities, *state). A part of the state with no elements is left out."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, shapes = iter(tensors), self.model.initial_state(token.shape[0])
        state = State(*map_tensors(lambda part: part if 0 in part.shape[1:] else next(given), list(shapes)))
        hidden, state = self.model(token[:, None], state)
        return self.model.head.log_probs(hidden[:, 0]), *_tensors(state)


def _tensors(state: State) -> list[Tensor]:
    return [tensor for tensor in state.tensors() if 0 not in tensor.shape[1:]]


def export(trained: TrainedModel, folder: Path, int8: bool = False) -> None:
    model = trained.model.cpu()
    _refuse_what_cannot_be_exported(model, folder)
    step, start = _trace(model), [tensor.numpy() for tensor in _tensors(model.initial_state(1))]
    step = _quantised(step) if int8 else step
    facts = {"end_id": model.end_id, "vocab_size": model.vocab_size, "initial_state": [x.max().item() for x in start]}
    for name, graph in {"step.onnx": step, "score.onnx": scoring_model(step, start, model.end_id)}.items():
        onnx.helper.set_model_props(graph, {key: to_json(value) for key, value in facts.items()} | {"maker": "gcnn-lm"})
        with replacing(folder / name) as file:
            file.write(graph.SerializeToString())
    write_text(folder / "tokenizer.json", trained.codec.to_json())


def perplexities(trained: TrainedModel, folder: Path, lines: list[list[int]], batch: int = 64) -> tuple[float, float]:
    """Of the model and of its export, on lines of ids without their end tokens."""
    session, nats, lines = onnxruntime.InferenceSession(folder / "score.onnx"), 0.0, sorted(lines, key=len)
    for group in (lines[start : start + batch] for start in range(0, len(lines), batch)):
        x = np.array([ids + [0] * (len(group[-1]) - len(ids)) for ids in group], dtype=np.int64)
        nats += session.run(None, {"x": x, "x_lens": np.array([len(ids) for ids in group])})[0].sum(dtype=np.float64)
    own = np.concatenate(LineScorer(trained.model).log_probs([Line([*ids, trained.end_id]) for ids in lines]), axis=1)
    return float(np.exp(-own.mean(dtype=np.float64))), float(np.exp(nats / own.size))


def _refuse_what_cannot_be_exported(model: LanguageModel, folder: Path) -> None:
    if model.token_memory is not None:
        raise UserError("a model with model.token_memory cannot be exported: its state has no fixed size.")
    if not all(hasattr(mixer, "initial_state") for mixer in model.mixers):
        raise UserError(f"model.kind '{model.config.kind}' cannot be exported: it has no initial_state(batch).")
    if any((tensor != tensor.flatten()[0]).any() for tensor in _tensors(model.initial_state(1))):
        raise UserError(f"model.kind '{model.config.kind}' cannot be exported: its initial_state is not one value.")
    if 4 * model.sizes()["parameters"] > MOST_BYTES:
        raise UserError("the model cannot be exported: an ONNX file holds at most 2 GB.")
    is_earlier_export = (path := folder / "step.onnx").exists() and b"gcnn-lm" in path.read_bytes()[-4096:]
    if not is_earlier_export and (taken := [name for name in FILES if (folder / name).exists()]):
        raise UserError(f"{folder} already holds {taken[0]}, which would be lost. Choose another --out.")


def _trace(model: LanguageModel) -> Any:
    state, batch = [tensor.clone() for tensor in _tensors(model.initial_state(3))], {0: torch.export.Dim("batch")}
    names = [f"state_{index}" for index in range(len(state))]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _Step(model).eval(),
                (torch.zeros(3, dtype=torch.int64), *state),
                input_names=["token", *names],
                output_names=["log_probs", *(f"next_{name}" for name in names)],
                dynamic_shapes=(batch, (batch,) * len(state)) if state else (batch,),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"'{model.config.unit_name}' cannot be exported: {cause[:300]}") from error
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return graph


def _quantised(step: Any) -> Any:
    """Weights are stored in 8 bits, and the inputs of products are rounded to 8 bits as they come."""
    step.graph.ClearField("value_info")  # the quantiser transposes weights, and then objects to their recorded shapes
    logging.disable(logging.WARNING)  # it advises the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            quantization.quantize_dynamic(
                step,
                path := Path(scratch, "step.onnx"),
                ["MatMul", "Gather", "LSTM"],
                per_channel=True,
                reduce_range=True,
            )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
