"""A linear map and a softmax, a part at a time, so that a whole batch's logits never exist."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gcnn_lm.model.hardware import product_dtype


class Choice(NamedTuple):
    """Rows that each choose one class."""

    features: Tensor  # (rows, width)
    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)
    labels: Tensor  # (rows,)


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
    dtype = torch.promote_types(logits.dtype, torch.float32)
    in_place = logits.is_cpu and logits.dtype == dtype and not torch.compiler.is_compiling()  # spares the cache
    probs = torch.softmax(logits, -1, out=logits) if in_place else logits.softmax(-1, dtype=dtype)
    label_probs = probs.gather(1, labels[:, None])
    # The floor caps a token's reported loss at 87 nats and saves a second exponential. The gradient stays exact.
    loss = -label_probs.clamp_min(torch.finfo(probs.dtype).tiny).log().sum()
    if torch.compiler.is_compiling():  # this form fuses with the softmax
        is_label = torch.arange(probs.shape[1], device=probs.device) == labels[:, None]
        return loss, torch.where(is_label, probs - 1, probs).to(logits.dtype)
    return loss, probs.scatter_(1, labels[:, None], label_probs - 1).to(logits.dtype)


SoftmaxKernel = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class _CrossEntropy(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk's softmax is at hand."""

    @staticmethod
    def forward(ctx: Any, kernel: SoftmaxKernel, *tensors: Tensor) -> Tensor:
        choice = Choice(*tensors)
        low = _cast(choice)
        loss, feature_grads = choice.weight.new_zeros(()), []
        weight_grad, bias_grad = torch.zeros_like(choice.weight), torch.zeros_like(choice.bias)
        for features, labels in _chunks(low):
            chunk_loss, logit_grad = kernel(F.linear(features, low.weight, low.bias), labels)
            loss += chunk_loss
            feature_grads.append(logit_grad @ low.weight)
            bias_grad += logit_grad.sum(0)
            if logit_grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(logit_grad.T, features)
            else:
                weight_grad += logit_grad.T @ features
        ctx.save_for_backward(torch.cat(feature_grads).to(choice.features.dtype), weight_grad, bias_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale for gradient in ctx.saved_tensors), None


def cross_entropy(choice: Choice, kernel: SoftmaxKernel = softmax_gradient) -> Tensor:
    """The summed loss, for training. With no rows it is zero, and so are the gradients."""
    return _CrossEntropy.apply(kernel if len(choice.labels) else softmax_gradient, *choice)
