"""A linear map and a softmax, a part at a time, so that a whole batch's logits never exist."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gcnn_lm.model.hardware import product_dtype

PADDING = -1
ALIGNMENT = 64  # a GPU's products are fastest when each dimension is a multiple of this


class Choice(NamedTuple):
    """Rows that each choose one class."""

    features: Tensor  # (rows, width)
    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)
    labels: Tensor  # (rows,); in training, PADDING marks a row that does not count


def _logits_at_once(choice: Choice) -> int:
    """A CPU wants logits that fit its cache, and a GPU wants few launches."""
    return 1 << (22 if choice.features.is_cpu else 28)


def _chunks(choice: Choice) -> Iterator[tuple[Tensor, Tensor]]:
    classes = len(choice.weight)
    rows = max(1, _logits_at_once(choice) // classes, min(512, (1 << 26) // classes))  # few rows make a slow product
    return zip(choice.features.split(rows), choice.labels.split(rows), strict=True)


def _cast(choice: Choice) -> Choice:
    dtype = product_dtype(choice.features)
    return Choice(choice.features.to(dtype), choice.weight.to(dtype), choice.bias.to(dtype), choice.labels)


@torch.no_grad()
def label_log_probs(choice: Choice) -> Tensor:
    """(rows,), for inference. With no gradient to find, all rows can take the classes a slice at a time."""
    low, full = _cast(choice), choice.weight.dtype
    size = max(256, _logits_at_once(choice) // 2 // max(1, len(choice.labels)))
    picked, normalisers = [], []
    room = low.features.new_empty(len(choice.labels) * min(size, len(low.weight)))  # fresh memory is slow to touch
    for index, (weight, bias) in enumerate(zip(low.weight.split(size), low.bias.split(size), strict=True)):
        out = room[: len(choice.labels) * len(weight)].view(len(choice.labels), len(weight))
        logits = torch.addmm(bias, low.features, weight.T, out=out).to(full)
        place = (choice.labels[:, None] - index * size).clamp(0, len(weight) - 1)  # the label, if it is in this slice
        picked.append(logits.gather(1, place))
        log_probs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)  # faster than logsumexp
        normalisers.append(picked[-1] - log_probs.gather(1, place))
    label_logits = torch.cat(picked, dim=1).gather(1, choice.labels[:, None] // size)[:, 0]
    return label_logits - torch.cat(normalisers, dim=1).logsumexp(dim=1)


def softmax_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient at the logits, softmax − one-hot. The logits may be overwritten."""
    dtype, labels = torch.promote_types(logits.dtype, torch.float32), labels[:, None]
    if torch.compiler.is_compiling():  # this form fuses with the softmax
        log_probs = logits.log_softmax(-1, dtype=dtype)
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        gradient = torch.where(labels == PADDING, 0, log_probs.exp() - is_label.to(dtype))
        return -torch.where(is_label, log_probs, 0).sum(), gradient.to(logits.dtype)
    # This spares the cache. In bf16 the softmax still sums in fp32, and its result is rounded as the gradient would be.
    in_place = logits.is_cpu and logits.dtype != torch.float16
    probs = torch.softmax(logits, -1, out=logits) if in_place else logits.softmax(-1, dtype=dtype)
    is_padding, labels = labels == PADDING, labels.clamp_min(0)
    label_probs = probs.gather(1, labels).to(dtype)
    # The floor caps a token's reported loss at 87 nats and saves a second exponential. The gradient stays exact.
    loss = -label_probs.clamp_min(torch.finfo(probs.dtype).tiny).log().masked_fill(is_padding, 0).sum()
    rows = torch.arange(len(probs), device=probs.device)[:, None]
    probs[rows, labels] = (label_probs - 1).to(probs.dtype)  # in bf16, scatter_ would copy all of probs to fp32
    gradient = probs.to(logits.dtype)
    return loss, gradient if logits.is_cpu and not is_padding.any() else gradient.masked_fill_(is_padding, 0)


class _CrossEntropy(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's softmax is at hand."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        low = _cast(Choice(features, weight, bias, labels))
        loss, feature_grads = weight.new_zeros(()), []
        weight_grad, bias_grad = torch.zeros_like(weight), torch.zeros_like(bias)
        for rows, row_labels in _chunks(low):
            chunk_loss, logit_grad = softmax_gradient(F.linear(rows, low.weight, low.bias), row_labels)
            loss = loss + chunk_loss
            feature_grads.append(logit_grad @ low.weight)
            bias_grad += logit_grad.sum(0)
            if logit_grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(logit_grad.T, rows)
            else:
                weight_grad += logit_grad.T @ rows
        ctx.save_for_backward(torch.cat(feature_grads).to(features.dtype), weight_grad, bias_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None


def cross_entropy(choice: Choice) -> Tensor:
    """The summed loss, for training. With no rows it is zero, and so are the gradients."""
    # In bf16 a CPU builds a kernel for each new shape, and the size of a sample changes with every step.
    wants_alignment = not choice.features.is_cpu or product_dtype(choice.features) == torch.bfloat16
    if wants_alignment and (spare := -len(choice.weight) % ALIGNMENT):  # classes that are never chosen
        weight, bias = F.pad(choice.weight, (0, 0, 0, spare)), F.pad(choice.bias, (0, spare), value=-torch.inf)
        choice = choice._replace(weight=weight, bias=bias)
    return _CrossEntropy.apply(*choice)
