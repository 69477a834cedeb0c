"""Logs how the gradient flows through each layer."""

from typing import Any

from pytorch_lightning import Trainer

from gcnn_lm.errors import UserError
from gcnn_lm.inference.diagnostics import diagnose, fixed_sample
from gcnn_lm.training.callbacks import StepCallback, is_diagnosed
from gcnn_lm.training.loggers import MetricsLogger
from gcnn_lm.training.module import LanguageModelModule


class GradientDiagnostics(StepCallback):
    """After warm-up, every `log.diagnostics_every` steps and at the end. `latest` holds the last report."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not (corpus := getattr(getattr(trainer, "datamodule", None), "corpus", None)):
            raise UserError("GradientDiagnostics reads the validation text. Pass a CorpusDataModule to Trainer.fit.")
        self._sample = fixed_sample(corpus.split("valid").stream, pl_module.model.window)

    def on_step_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.is_global_zero and is_diagnosed(trainer, module):
            self.latest = diagnose(module.model, self._sample)
            for logger in trainer.loggers:
                figures = self.latest if isinstance(logger, MetricsLogger) else _scalars(self.latest)
                logger.log_metrics(figures, module.steps_taken)


def _scalars(report: dict[str, Any]) -> dict[str, float]:
    figures = {"memory_gate": report["memory_gate"]}
    for layer in report["gradients"]:
        figures |= {f"{name}/layer_{layer['layer']}": layer[name] for name in layer.keys() - {"layer", "block"}}
    return {name: value for name, value in sorted(figures.items()) if value is not None}
