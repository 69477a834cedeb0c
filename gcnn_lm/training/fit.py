"""One rank's whole run: claim the folder, build or restore the model, and hand it to Lightning."""

import logging
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from gcnn_lm.config import Config
from gcnn_lm.corpus.prepared import Corpus
from gcnn_lm.errors import UserError
from gcnn_lm.model.hardware import choose_device, describe_hardware, tune_process
from gcnn_lm.model.language_model import LanguageModel
from gcnn_lm.model.store import load_weights, model_folder, save_description
from gcnn_lm.training.batches import WindowDataModule
from gcnn_lm.training.checkpoint import load_checkpoint
from gcnn_lm.training.loggers import cut_metrics, requested_loggers
from gcnn_lm.training.module import LanguageModelModule
from gcnn_lm.training.optimiser import Budget
from gcnn_lm.training.ranks import Ranks
from gcnn_lm.training.run_folder import RunFolder, locked, run_identity
from gcnn_lm.training.supervisor import Supervisor

log = logging.getLogger(__name__)


def fit(config: Config, corpus: Corpus, ranks: Ranks) -> None:
    assert config.out is not None
    device = choose_device(config.train.devices, ranks.local_index)
    tune_process(config.train.threads, ranks.local_count)
    folder, budget = RunFolder(Path(config.out)), Budget.plan(config.train, corpus.split("train").tokens)
    try:
        with ranks.connected(device), ExitStack() as resources:
            ranks.from_leader(lambda: resources.enter_context(locked(folder.path)))
            if ranks.from_leader(lambda: folder.has_work(run_identity(config, corpus), budget)):
                module = LanguageModelModule(build_model(config, corpus).to(device), config, budget)
                _train(module, corpus, folder, ranks, resources)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the GPU ran out of memory. Lower --train.micro_batch_size, which leaves the result the same; "
            "or else --train.window, --model.width or --model.depth."
        ) from error


def build_model(config: Config, corpus: Corpus) -> LanguageModel:
    torch.manual_seed(config.seed)
    model = LanguageModel(config.model, corpus.codec.size, corpus.codec.end_id, config.train.window)
    model.head.start_from_unigrams(torch.from_numpy(corpus.counts))
    if config.init_from:
        load_weights(model_folder(config.init_from), model)
    return model


def _train(module: LanguageModelModule, corpus: Corpus, folder: RunFolder, ranks: Ranks, resources: ExitStack) -> None:
    config, model = module.config, module.model
    resumes = ranks.from_leader(folder.checkpoint.exists)
    if resumes:
        load_checkpoint(folder.checkpoint, module)
    supervisor = Supervisor(module, folder, corpus.split("valid"), ranks, loggers=[])

    def open_outputs() -> None:
        hardware = describe_hardware(model.device) | {"ranks": ranks.count, "precision": module.precision}
        facts = model.sizes() | {"receptive_field": config.model.receptive_field, "hardware": hardware}
        folder.claim(config, corpus, module.budget, facts)
        if not resumes:  # so that even a run which diverges at once leaves a model
            save_description(folder.model, model, corpus.codec)
            supervisor.validator.save(model)
        cut_metrics(folder.metrics, module.progress.metrics_bytes)
        _announce(module, corpus, folder, ranks)
        for logger in requested_loggers(config, folder.path, folder.summary()["id"], module.progress.step):
            supervisor.loggers.append(resources.enter_context(logger))

    ranks.from_leader(open_outputs)
    data = WindowDataModule(corpus, config, module.progress.step, ranks.index, ranks.count)
    with warnings.catch_warnings():  # Lightning's advice is about its own loaders, loggers and launchers
        warnings.filterwarnings("ignore", module=r"pytorch_lightning|lightning_fabric")
        _trainer(model.device, ranks, supervisor).fit(module, datamodule=data)


def _announce(module: LanguageModelModule, corpus: Corpus, folder: RunFolder, ranks: Ranks) -> None:
    config, model = module.config, module.model
    name = describe_hardware(model.device)["name"]
    log.info("device      %s (%s) x %d, %s", model.device.type, name, ranks.count, module.precision)
    log.info("parameters  %s, %s", f"{model.sizes()['parameters']:,}", config.model.unit_name)
    log.info("plan        %s of %s tokens", module.budget, f"{config.train.batch_size * config.train.window:,}")
    log.info("run folder  %s", folder.path)
    log.info("cache       %s", corpus.folder)
    if module.progress.step:
        log.info("resuming from step %s", f"{module.progress.step:,}")
    if (field := config.model.context_to_train) > config.train.window / 2:
        log.warning(
            "the receptive field (%d) is over half of train.window (%d), so most tokens are trained with less context "
            "than they are evaluated with. Raise --train.window.",
            field,
            config.train.window,
        )


def _trainer(device: torch.device, ranks: Ranks, supervisor: Supervisor) -> Trainer:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    several = ranks.count > 1
    return Trainer(
        accelerator=device.type,
        devices=ranks.local_count,
        num_nodes=ranks.count // ranks.local_count,
        strategy=DDPStrategy(gradient_as_bucket_view=True) if several else SingleDeviceStrategy(device),
        plugins=[TorchElasticEnvironment() if several else LightningEnvironment()],  # Ranks has dealt with SLURM
        callbacks=[supervisor],
        max_epochs=-1,  # the supervisor ends the run
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
