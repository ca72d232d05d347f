"""Hugging Face's Trainer, Lightning and torchao, with the optimizer swapped and nothing else."""

import copy

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.demos import BoringModel

import adamite.torch
from tests.support import assert_same

# Their own notices, about workers, pinned memory and the like.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("options", [{}, {"state_bits": 8, "grad_bits": 8}], ids=str)
def test_trainer_trains_checkpoints_and_resumes(tmp_path, options):
    tokens = torch.arange(16 * 12).view(16, 12) % 7
    config = transformers.GPT2Config(vocab_size=8, n_positions=12, n_embd=32, n_layer=1, n_head=2)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 8}

    def run(resume=None):
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            tmp_path, save_steps=4, logging_steps=1, use_cpu=True, disable_tqdm=True, **batches
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
            optimizer_cls_and_kwargs=adamite.torch.for_trainer(arguments, lr=0.01, **options),
        )
        weight, kinds = model.transformer.h[0].mlp.c_fc.weight, set()
        weight.register_hook(lambda _: kinds.add(hasattr(weight.grad, "stored")))
        trainer.train(resume_from_checkpoint=resume)
        assert (True in kinds) == bool(options)
        assert isinstance(trainer.optimizer.optimizer, adamite.torch.AdamW)
        return model.state_dict(), [
            row["loss"] for row in trainer.state.log_history if "loss" in row
        ]

    weights, losses = run()
    assert losses[-1] < 0.8 * losses[0]
    assert_same(run(str(tmp_path / "checkpoint-4"))[0], weights)


@pytest.mark.parametrize("scaled", [False, True])
def test_lightning_with_mixed_precision_and_clipping(scaled):
    class Model(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.layer, self.make = torch.nn.Linear(4, 1), make

        def training_step(self, x, _):
            return (self.layer(x) - x.sum(1, keepdim=True)).square().mean()

        def configure_optimizers(self):
            return self.make(self.parameters(), lr=0.05, eps=0.01)

    def run(make):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", init_scale=64) if scaled else None
        precision = lightning.pytorch.plugins.MixedPrecision(
            "16-mixed" if scaled else "bf16-mixed", "cpu", scaler
        )
        model = Model(make)
        start = model.layer.weight.detach().clone()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            plugins=[precision],
            gradient_clip_val=0.1,
            barebones=True,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=8))
        return model.layer.weight.detach() - start

    moved = run(adamite.torch.AdamW)
    assert moved.abs().min() > 0.01
    torch.testing.assert_close(moved, run(torch.optim.AdamW))


def test_trainers_arguments_reach_the_optimizer(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_positions=12, n_embd=16, n_layer=1, n_head=2)
    given = {"learning_rate": 5e-5, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.2}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **given)
    pair = adamite.torch.for_trainer(arguments, adamite.torch.RAdam, state_bits=8)
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, optimizer_cls_and_kwargs=pair)
    optimizer = trainer.create_optimizer()
    expected = {"lr": 5e-5, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.2, "state_bits": 8}
    expected["decoupled_weight_decay"] = True
    assert {key: optimizer.param_groups[0][key] for key in expected} == expected
    assert type(optimizer) is adamite.torch.RAdam


def test_trainers_optim_args_are_options(tmp_path):
    def options(text, **keywords):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, optim_args=text)
        return adamite.torch.for_trainer(arguments, **keywords)[1]

    text = "state_bits=8, betas=(0.5, 0.9),nonfinite=skip, master_weights=false, seed=1"
    expected = {"state_bits": 8, "betas": (0.5, 0.9), "nonfinite": "skip", "master_weights": False}
    assert options(text, seed=2).items() >= {**expected, "seed": 2}.items()
    with pytest.raises(TypeError, match="optim_args has 'rank=8', which is not one of AdamW's"):
        options("rank=8")


@pytest.mark.parametrize("limit", [1.0, 0.0])
def test_stepping_during_backward_under_trainers_clipping(tmp_path, limit):
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    before, optimizer = copy.deepcopy(model.state_dict()), adamite.torch.AdamW(model.parameters())
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(tmp_path, max_steps=2, max_grad_norm=limit, use_cpu=True),
        train_dataset=[{"input_ids": torch.arange(4), "labels": torch.arange(4)}],
        optimizers=(optimizer, None),
    )
    with optimizer.step_in_backward():
        if limit:
            with pytest.raises(RuntimeError, match=r"Trainer clips.*Set its max_grad_norm to 0"):
                trainer.train()
            assert_same(model.state_dict(), before)
        else:
            trainer.train()
            assert {state["step"].item() for state in optimizer.state.values()} == {2}


def test_stepping_during_backward_under_lightnings_clipping():
    class Model(BoringModel):
        def configure_optimizers(self):
            optimizer = adamite.torch.AdamW(self.parameters())
            optimizer.step_in_backward()
            return optimizer

    fitter = lightning.Trainer(accelerator="cpu", max_steps=1, gradient_clip_val=1, barebones=True)
    with pytest.raises(RuntimeError, match="Set its gradient_clip_val to 0"):
        fitter.fit(Model())


def test_lightnings_command_line_takes_the_full_path(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["train.py"])
    for module, more in [(adamite.torch, ["--optimizer.state_bits=8"]), (torch.optim, [])]:
        words = [f"--optimizer={module.__name__}.AdamW", "--optimizer.lr=0.5", *more]
        optimizer = LightningCLI(BoringModel, args=words, run=False).model.configure_optimizers()
        assert type(optimizer) is module.AdamW
        assert (optimizer.defaults["lr"], optimizer.defaults.get("state_bits")) == (
            0.5,
            8 if more else None,
        )


def test_torchaos_int8_weights_are_refused_by_name():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    model = torch.nn.Linear(8, 4)
    quantize_(model, int8_weight_only_quantized_training())
    with pytest.raises(ValueError, match=r"'weight': its type, Int8Quantized.* lacks tensor"):
        adamite.torch.AdamW(model.named_parameters())
    model.weight.requires_grad_(False)
    optimizer = adamite.torch.AdamW(model.named_parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    assert list(optimizer.state) == [model.bias]
