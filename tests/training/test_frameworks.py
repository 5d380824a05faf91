"""Hugging Face's Trainer and Lightning train a compiled model as they do the plain one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import magneto

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
BACKENDS = [pytest.param("eager", marks=pytest.mark.slow), "aot_eager", INDUCTOR]


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.fixture
def transformers():
    pytest.importorskip("accelerate")
    yield pytest.importorskip("transformers")
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def language_model(transformers):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def texts():
    """With a column that the model does not take, and unequal numbers of labels."""
    tokens = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < at % 5, -100), "source": "a"}
        for at, row in enumerate(tokens)
    ]


def trainer_for(transformers, model, folder, **settings):
    defaults = {
        "output_dir": str(folder),
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "max_steps": 4,
        "learning_rate": 0.1,
        "optim": "sgd",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
    }
    arguments = transformers.TrainingArguments(**defaults | settings)
    return transformers.Trainer(model, arguments, train_dataset=texts(), eval_dataset=texts())


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_trains_evaluates_saves_and_resumes(transformers, backend, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2}
    plain = trainer_for(transformers, language_model(transformers), tmp_path / "plain", **settings)
    plain.train()
    compiled = magneto.compile(language_model(transformers), backend=backend, fullgraph=True)
    trainer = trainer_for(transformers, compiled, tmp_path, **settings)
    trainer.train()

    assert trainer.label_names == ["labels"] and trainer.model_accepts_loss_kwargs
    for name in ("loss", "grad_norm", "eval_loss"):
        assert_close(logged(trainer, name), logged(plain, name))
    counts = magneto.stats(compiled)
    assert (counts.calls, counts.recordings, counts.graph_runs) == (16, 2, 14)

    trainer.save_model(tmp_path / "final")
    for folder in ("final", "checkpoint-4"):
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / folder, output_loading_info=True
        )
        assert type(loaded) is transformers.GPT2LMHeadModel and not any(report.values())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        assert_close(loaded.state_dict(), plain.model.state_dict())

    resumed = magneto.compile(language_model(transformers), backend=backend, fullgraph=True)
    again = trainer_for(transformers, resumed, tmp_path / "again", **settings)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), plain.model.state_dict())
    assert magneto.stats(resumed).graph_runs == 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_with_bfloat16_autocast(transformers, backend, tmp_path):
    plain = trainer_for(transformers, language_model(transformers), tmp_path / "plain", bf16=True)
    plain.train()
    model = language_model(transformers)
    compiled = magneto.compile(model, backend=backend, fullgraph=True)
    trainer = trainer_for(transformers, compiled, tmp_path, bf16=True)
    trainer.train()

    assert_close(logged(trainer, "loss"), logged(plain, "loss"), 1e-2)
    counts = magneto.stats(compiled)
    assert (counts.calls, counts.recordings, counts.graph_runs) == (8, 1, 7)
    assert_close(trainer.evaluate()["eval_loss"], plain.evaluate()["eval_loss"], 1e-2)

    unwrapped = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    tokens = texts()[0]["input_ids"][None]
    reference = language_model(transformers).eval()
    reference.load_state_dict(unwrapped.state_dict())
    for each in (unwrapped, unwrapped, model):
        assert_close(each(tokens).logits, reference(tokens).logits)
    assert magneto.stats(model).calls == 14


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, features, labels=None):
        prediction = self.body(features).squeeze(1)
        return {"loss": F.mse_loss(prediction, labels), "logits": prediction}


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_with_a_module_of_the_users(transformers, backend, tmp_path):
    from safetensors.torch import load_file

    rows = [{"features": row, "label": row.sum(), "source": "a"} for row in torch.randn(16, 4)]
    plain = Regressor()
    compiled = magneto.compile(copy.deepcopy(plain), backend=backend, fullgraph=True)
    predictions = []
    for model in (plain, compiled):
        trainer = trainer_for(transformers, model, tmp_path, per_device_train_batch_size=4)
        trainer.train_dataset = rows
        trainer.train()
        predictions.append(trainer.predict(rows).predictions)

    assert_close(*predictions)
    counts = magneto.stats(compiled)
    assert (counts.calls, counts.recordings, counts.graph_runs) == (12, 2, 10)
    loaded = Regressor()
    loaded.load_state_dict(load_file(tmp_path / "checkpoint-4" / "model.safetensors"))
    assert_close(loaded.state_dict(), plain.state_dict())


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


def classifier_type(lightning):
    class Classifier(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 3)
            self.net = nn.Sequential(*layers)
            self.losses = []

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, index):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("train_loss", loss, on_epoch=True)
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Classifier


def fit(lightning, model, folder, epochs=3, checkpoint=None, **settings):
    torch.manual_seed(1)
    data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
    batches = torch.utils.data.DataLoader(data, batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        **settings,
    )
    trainer.fit(model, batches, batches, ckpt_path=checkpoint)
    return trainer


def with_compiled_child(model, backend):
    model.net = magneto.compile(model.net, backend=backend, fullgraph=True)
    return model, model.net


def compiled_whole(model, backend):
    compiled = magneto.compile(model, backend=backend)
    return compiled, compiled


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "precision", ["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("prepare", [compiled_whole, with_compiled_child])
def test_lightning_trains_logs_and_saves(lightning, prepare, precision, backend, tmp_path):
    cls = classifier_type(lightning)
    plain = cls(width=6)
    model, compiled = prepare(copy.deepcopy(plain), backend)
    history = []
    note = lambda *args: history.append(magneto.stats(compiled))
    callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=note)]
    expected = fit(lightning, plain, tmp_path / "plain", precision=precision)
    trainer = fit(lightning, model, tmp_path, precision=precision, callbacks=callbacks)

    tolerance = 1e-4 if precision == "32-true" else 3e-2
    assert_close(model.losses, plain.losses, tolerance)
    assert_close(trainer.callback_metrics, expected.callback_metrics, tolerance)
    before, last = history[-2:]
    assert last.recordings == before.recordings and last.replays == before.replays + 8
    assert last.graph_runs >= before.graph_runs + 8

    checkpoint = trainer.checkpoint_callback.best_model_path
    loaded = cls.load_from_checkpoint(checkpoint)
    assert type(loaded) is cls and type(loaded.net) is nn.Sequential
    assert_close(loaded.state_dict(), plain.state_dict(), tolerance)

    resumed, _ = prepare(cls(width=6), backend)
    for each in (resumed, loaded):
        fit(lightning, each, tmp_path / "again", 4, checkpoint, precision=precision)
    assert len(resumed.losses) == 4
    assert_close(resumed.losses, loaded.losses, tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
def test_lightning_steps_that_never_call_forward(lightning, backend, tmp_path):
    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)

        def training_step(self, batch, batch_idx):
            return F.mse_loss(self.decoder(self.encoder(batch[0]).tanh()), batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    plain = Autoencoder()
    compiled = magneto.compile(copy.deepcopy(plain), backend=backend, fullgraph=True)
    for model in (plain, compiled):
        fit(lightning, model, tmp_path, enable_checkpointing=False)
    assert_close(compiled.state_dict(), plain.state_dict())
    counts = magneto.stats(compiled)
    assert (counts.calls, counts.recordings, counts.graph_runs) == (12, 1, 11)
