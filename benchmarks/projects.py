"""Frameworks that are built on Lightning, each used unedited and in its own usual way.

`train` takes a seed, the callbacks to add, and a factor on the length. It returns an error on held-out data. `reopen`
saves, loads and predicts in the framework's own way, and returns that error again. `resume` trains on.

Beside the data of workloads.py and more_workloads.py, they use ChEMBL's assay CHEMBL2321810, which ships with RDKit.
"""

import functools
import math
import sys
from pathlib import Path
from unittest import mock

import numpy
import pandas
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from new_workloads import NEW
from sklearn.datasets import load_digits
from statsmodels.datasets import co2
from workloads import WORKLOADS, Task, perceptron

import lightning_lr

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
HORIZON = 8  # Weeks.
HISTORY = 52
HELD_OUT = 400


@functools.cache
def carbon_dioxide():
    change = co2.load_pandas().data["co2"].interpolate().diff(4).dropna().to_numpy("float32")
    return pandas.DataFrame({"unique_id": "Mauna Loa", "ds": range(len(change)), "y": change})


def longer(length, times):
    return math.ceil(length * times)


class NeuralForecast:
    def train(self, seed, callbacks, times=1):
        import neuralforecast

        options = {"max_steps": longer(500, times), "hidden_size": 128, "windows_batch_size": 128, "random_seed": seed}
        model = neuralforecast.models.MLP(HORIZON, HISTORY, **options, callbacks=callbacks, **QUIET)
        self.forecaster = neuralforecast.NeuralForecast([model], freq=1)
        self.forecaster.fit(carbon_dioxide()[:-HELD_OUT], val_size=200)
        return self.error(self.forecaster)

    def error(self, forecaster):
        table = carbon_dioxide()
        ends = range(len(table) - HELD_OUT, len(table) - HORIZON, 2)
        pasts = pandas.concat(table[end - HISTORY : end].assign(unique_id=end) for end in ends)
        forecast = forecaster.predict(pasts)
        return float(numpy.abs(forecast["MLP"].to_numpy() - table["y"].to_numpy()[forecast["ds"]]).mean())

    def reopen(self):
        self.forecaster.save("saved", overwrite=True)
        self.forecaster = type(self.forecaster).load("saved")
        return self.error(self.forecaster)

    def resume(self, callbacks):
        self.forecaster.models[0].trainer_kwargs["callbacks"] = callbacks  # It saves none.
        self.forecaster.fit(carbon_dioxide()[:-HELD_OUT], val_size=200)


class Darts:
    def train(self, seed, callbacks, times=1):
        from darts import TimeSeries
        from darts.models import TiDEModel

        self.series = TimeSeries.from_values(carbon_dioxide()["y"].to_numpy())
        options = {"n_epochs": longer(15, times), "random_state": seed, "model_name": "model", "work_dir": "."}
        trainer = {"callbacks": callbacks, "accelerator": "cpu", "enable_progress_bar": False}
        saving = {"save_checkpoints": True, "force_reset": True}
        self.model = TiDEModel(HISTORY, HORIZON, **options, **saving, pl_trainer_kwargs=trainer)
        self.fit()
        return self.error()

    def fit(self, **options):
        train, val = self.series[:-HELD_OUT].split_before(0.88)
        self.model.fit(train, val_series=val, **options)

    def error(self):
        start = len(self.series) - HELD_OUT
        options = {"forecast_horizon": HORIZON, "retrain": False, "last_points_only": False}
        return float(self.model.backtest(self.series, start=start, metric=self.metric(), **options))

    @staticmethod
    def metric():
        from darts.metrics import mae

        return mae

    def reopen(self):
        from darts.utils.serialization import add_safe_globals

        add_safe_globals(lightning_lr.safe_globals())
        self.model.save("saved.pt")
        self.model = type(self.model).load("saved.pt")
        return self.error()

    def resume(self, callbacks):
        self.model = type(self.model).load_from_checkpoint("model", ".", best=False)
        self.fit(epochs=17)


class WithOwnTrainer:
    """A framework that gives a LightningModule, and leaves the Trainer to the user."""

    LOADING = {}  # noqa: RUF012

    def train(self, seed, callbacks, times=1):
        seed_everything(seed, verbose=False)
        self.seed = seed
        self.model = self.build()
        self.trainer = self.new_trainer(callbacks, times)
        self.trainer.fit(self.model, *self.loaders()[:2])
        return self.error(self.model)

    def new_trainer(self, callbacks, times):
        return Trainer(max_epochs=longer(self.EPOCHS, times), callbacks=callbacks, **QUIET)

    def reopen(self):
        self.trainer.save_checkpoint("saved.ckpt")
        return self.error(type(self.model).load_from_checkpoint("saved.ckpt", **self.LOADING))

    def resume(self, callbacks):
        trainer = self.new_trainer(callbacks, 1.2)
        trainer.fit(self.build(), *self.loaders()[:2], ckpt_path="saved.ckpt", weights_only=False)


class PyTorchForecasting(WithOwnTrainer):
    EPOCHS = 12
    LOADING = {"weights_only": False}  # noqa: RUF012

    @staticmethod
    @functools.cache
    def data():
        from pytorch_forecasting import TimeSeriesDataSet

        table = carbon_dioxide()
        columns = {"time_idx": "ds", "target": "y", "group_ids": ["unique_id"], "time_varying_unknown_reals": ["y"]}
        lengths = {"max_encoder_length": HISTORY, "max_prediction_length": HORIZON}
        train = TimeSeriesDataSet(table[: -HELD_OUT - 200], **columns, **lengths)
        rest = table[-HELD_OUT - 200 - HISTORY : -HELD_OUT], table[-HELD_OUT - HISTORY :]
        return train, *(TimeSeriesDataSet.from_dataset(train, each, stop_randomization=True) for each in rest)

    def build(self):
        from pytorch_forecasting import NBeats

        return NBeats.from_dataset(self.data()[0], widths=[32, 64], num_blocks=[1, 1], log_interval=-1)

    def loaders(self):
        return [each.to_dataloader(train=each is self.data()[0], batch_size=32) for each in self.data()]

    def new_trainer(self, callbacks, times):
        return super().new_trainer([*callbacks, EarlyStopping("val_loss", min_delta=1e-4, patience=10)], times)

    def error(self, model):
        forecast = model.predict(self.loaders()[2], return_y=True, trainer_kwargs=dict(QUIET))
        return float((forecast.output - forecast.y[0].view_as(forecast.output)).abs().mean())


@functools.cache
def molecules():
    import rdkit

    folder = Path(rdkit.__file__).parent / "Contrib" / "FreeWilson" / "data"
    smiles = pandas.read_csv(folder / "CHEMBL2321810.smi", sep=" ", names=["smiles", "Name"])
    table = smiles.merge(pandas.read_csv(folder / "CHEMBL2321810_act.csv"))
    return table[["smiles", "Act"]].sample(frac=1, random_state=0)


class Chemprop(WithOwnTrainer):
    EPOCHS = 20

    @staticmethod
    @functools.cache
    def data():
        from chemprop import data

        points = [data.MoleculeDatapoint.from_smi(smiles, numpy.array([y])) for smiles, y in molecules().to_numpy()]
        train, val, test = map(data.MoleculeDataset, (points[:700], points[700:800], points[800:]))
        scaler = train.normalize_targets()
        val.normalize_targets(scaler)
        for each in (train, val, test):
            each.cache = True
        return train, val, test, scaler

    def build(self):
        from chemprop import models, nn

        output = nn.UnscaleTransform.from_standard_scaler(self.data()[3])
        head = nn.RegressionFFN(input_dim=48, hidden_dim=48, output_transform=output)
        return models.MPNN(nn.BondMessagePassing(d_h=48), nn.MeanAggregation(), head, batch_norm=True)

    def loaders(self):
        from chemprop.data import build_dataloader

        train, *others, _ = self.data()
        in_order = [build_dataloader(each, shuffle=False) for each in others]
        return [build_dataloader(train, 32, seed=self.seed), *in_order]

    def error(self, model):
        predicted = torch.cat(Trainer(**QUIET).predict(model, self.loaders()[2])).numpy()
        return float(numpy.square(predicted - self.data()[2].Y).mean())


class ChempropCommand:
    """The command takes no callbacks, so any that are given stand for LIGHTNING_LR=auto."""

    def command(self, line, callbacks=()):
        from chemprop.cli.main import main

        variables = {"LIGHTNING_LR": "auto" if callbacks else ""}
        with mock.patch.object(sys, "argv", ["chemprop", *line.split()]), mock.patch.dict("os.environ", variables):
            main()

    def train(self, seed, callbacks, times=1):
        molecules()[:800].to_csv("train.csv", index=False)
        molecules()[800:].to_csv("test.csv", index=False)
        self.line = (
            "train -i train.csv --message-hidden-dim 48 --ffn-hidden-dim 48 -b 32 --accelerator cpu -n 0 "
            f"--split-sizes 0.875 0.125 0 --pytorch-seed {seed} --data-seed {seed}"
        )
        self.command(f"{self.line} -o model --epochs {longer(20, times)}", callbacks)
        return self.reopen()

    def reopen(self):
        self.command("predict -i test.csv -o predicted.csv --model-paths model/model_0/best.pt --accelerator cpu -n 0")
        predicted = pandas.read_csv("predicted.csv").iloc[:, -1].to_numpy()
        return float(numpy.square(predicted - molecules()[800:].Act).mean())

    def resume(self, callbacks):
        self.command(f"{self.line} -o further --epochs 3 --checkpoint model/model_0/best.pt", callbacks)


class PyTorchTabular:
    @staticmethod
    @functools.cache
    def data():
        """The brightness of the middle pixel of a patch, from the rows above it."""
        train, test = (each.tensors for each in NEW["pixels, stopped"].data())
        tables = [
            pandas.DataFrame(x[:, 16:32].numpy()).add_prefix("x").assign(y=y[:, 0].numpy()) for x, y in (train, test)
        ]
        return tables[0][:4000], tables[1]

    def train(self, seed, callbacks, times=1):
        from pytorch_tabular import TabularModel, config, models

        seed_everything(seed, verbose=False)  # Its own seed comes after the first weights are drawn.
        train, _ = self.data()
        stopping = {"max_epochs": 1000, "early_stopping_patience": longer(3, times)}
        self.model = TabularModel(
            data_config=config.DataConfig(target=["y"], continuous_cols=list(train.columns[:-1])),
            model_config=models.CategoryEmbeddingModelConfig(task="regression", seed=seed),
            optimizer_config=config.OptimizerConfig(),
            trainer_config=config.TrainerConfig(**stopping, accelerator="cpu", progress_bar="none", seed=seed),
            verbose=False,
        )
        self.model.fit(train, callbacks=callbacks, seed=seed)
        return self.error()

    def error(self):
        _, test = self.data()
        return float(numpy.square(self.model.predict(test).iloc[:, -1] - test["y"]).mean())

    def reopen(self):
        self.model.save_model("saved")
        self.model = type(self.model).load_model("saved")
        return self.error()

    def resume(self, callbacks):
        self.model.train(self.model.model, self.model.prepare_dataloader(self.data()[0]), callbacks, max_epochs=3)


class Scvi:
    """The UCI digits are counts of pixels, as its own data are counts of transcripts."""

    def train(self, seed, callbacks, times=1):
        import anndata
        import scvi

        scvi.settings.seed = seed
        counts = load_digits().data.astype("float32")
        self.cells, self.held_out = anndata.AnnData(counts[:1400]), anndata.AnnData(counts[1400:])
        scvi.model.SCVI.setup_anndata(self.cells)
        self.model = scvi.model.SCVI(self.cells)
        self.fit(callbacks, longer(60, times))
        return self.error()

    def fit(self, callbacks, epochs):
        self.model.train(epochs, accelerator="cpu", callbacks=callbacks, enable_progress_bar=False)

    def error(self):
        torch.manual_seed(0)
        return -float(self.model.get_elbo(self.held_out))

    def reopen(self):
        self.model.save("saved", overwrite=True)
        self.model = type(self.model).load("saved", self.cells)
        return self.error()

    def resume(self, callbacks):
        self.fit(callbacks, 10)


class PeftLoRA(WithOwnTrainer):
    EPOCHS = 2
    workload = NEW["short LoRA"]

    def build(self):
        return self.workload.model(self.seed, self.workload.usual_rates[0])

    def loaders(self):
        return self.workload.loaders(self.seed)

    def error(self, model):
        return Trainer(**QUIET).validate(model, self.loaders()[1], verbose=False)[0]["val_loss"]

    def reopen(self):
        from peft import PeftModel

        self.trainer.save_checkpoint("saved.ckpt")
        self.model.network.body.save_pretrained("adapter")
        model = self.build()
        model.network.body = PeftModel.from_pretrained(model.network.body.unload(), "adapter")
        model.network.head = self.model.network.head
        return self.error(model)


class OptunaStudy:
    """Its module holds Optuna's trial, and so the storage, and reports to it."""

    workload = WORKLOADS["convolutional"]

    class Reporting(Task):
        def on_validation_end(self):
            if not lightning_lr.in_trial(self.trainer) and not self.trainer.sanity_checking:
                self.trial.report(float(self.trainer.callback_metrics["val_loss"]), self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def objective(self, seed, callbacks, times, trial):
        model = self.Reporting(self.workload, seed, None)
        model.network = torch.nn.Sequential(
            torch.nn.Flatten(), perceptron(196, trial.suggest_int("width", 16, 128), 10)
        )
        model.trial = trial
        trainer = Trainer(max_epochs=longer(4, times), callbacks=list(callbacks), enable_checkpointing=False, **QUIET)
        trainer.fit(model, *self.workload.loaders(seed))
        return float(trainer.callback_metrics["val_loss"])

    def train(self, seed, callbacks, times=1):
        import optuna

        self.storage = f"sqlite:///{Path('study.db').resolve()}"
        study = optuna.create_study(study_name="a", storage=self.storage, sampler=optuna.samplers.TPESampler(seed=seed))
        study.optimize(functools.partial(self.objective, seed, callbacks, times), n_trials=2)
        return study.best_value

    def reopen(self):
        import optuna

        self.study = optuna.load_study(study_name="a", storage=self.storage)
        assert [len(each.intermediate_values) for each in self.study.trials] == [4, 4]
        return self.study.best_value

    def resume(self, callbacks):
        self.study.optimize(functools.partial(self.objective, 0, callbacks, 1), n_trials=1)


PROJECTS = {
    "neuralforecast": NeuralForecast,
    "darts": Darts,
    "pytorch-forecasting": PyTorchForecasting,
    "pytorch-tabular": PyTorchTabular,
    "chemprop": Chemprop,
    "chemprop's command": ChempropCommand,
    "scvi-tools": Scvi,
    "peft": PeftLoRA,
    "Optuna": OptunaStudy,
}
