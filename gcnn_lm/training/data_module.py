"""The LightningDataModule: a prepared corpus, served to whichever ranks the Trainer has."""

from pytorch_lightning import LightningDataModule
from pytorch_lightning.trainer.states import TrainerFn

from gcnn_lm.config import Config
from gcnn_lm.corpus.codec import Codec
from gcnn_lm.corpus.prepare import prepare
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.corpus.sources import Texts
from gcnn_lm.errors import UserError
from gcnn_lm.training.batches import TrainingBatches
from gcnn_lm.training.validation import HeldOutPieces


class CorpusDataModule(LightningDataModule):
    def __init__(
        self,
        settings: Config,
        train: Texts | None = None,
        valid: Texts | None = None,
        test: Texts | None = None,
        *,
        corpus: Corpus | None = None,
    ) -> None:
        """Prepares the given texts, or else the corpus that the settings name. Ranks share the cache under a lock."""
        super().__init__()
        splits = {"train": train, "valid": valid, "test": test}
        texts = {name: given for name, given in splits.items() if given is not None}
        self.settings, self.corpus = settings, corpus or prepare(settings.data, texts)

    @property
    def tokenizer(self) -> Codec:
        return self.corpus.codec

    def train_dataloader(self) -> TrainingBatches:
        trainer, train = self.trainer, self.settings.train
        if trainer is None:
            return TrainingBatches(self.corpus, train, self.settings.seed, accumulation=train.micro_batches(1))
        accumulation, needed = trainer.accumulate_grad_batches, train.micro_batches(trainer.world_size)
        if accumulation % needed:
            raise UserError(f"train.micro_batch_size needs a Trainer with accumulate_grad_batches={needed}.")
        return TrainingBatches(self.corpus, train, self.settings.seed, self._next_step, self._place(), accumulation)

    def val_dataloader(self) -> HeldOutPieces:
        """The sample during `fit`, and the whole split for `validate`."""
        is_fitting = self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING
        return self.pieces("valid", sample=is_fitting)

    def test_dataloader(self) -> HeldOutPieces:
        return self.pieces("test")

    def pieces(self, split: str, sample: bool = False) -> HeldOutPieces:
        return HeldOutPieces(self.corpus, split, self.settings.train.valid_tokens if sample else None, self._place())

    def _place(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    def _next_step(self) -> int:
        return 0 if self.trainer is None else self.trainer.global_step
