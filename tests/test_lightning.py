"""Under Lightning a feed gives a plain loop's epochs, and resumes from any checkpoint."""

import itertools

import numpy as np
import pytest
import torch

import patchsweep as ps

lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]
RECORDS, EPOCHS = ps.Records.from_arrays(np.zeros((11, 1, 2, 2), np.uint8), np.arange(11)), 3


def new_feed():
    return ps.RecordFeed(RECORDS, 4, seed=3)


class Recorder(lightning.LightningModule):
    """Its checkpoints hold the labels that it has seen."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, _):
        self.seen.append(batch[1].tolist())
        return self.weight.sum()

    def validation_step(self, *_):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


def fit(feed, validates, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=EPOCHS, enable_checkpointing="callbacks" in options, **quiet, **options)
    trainer.fit(module := Recorder(), feed, new_feed() if validates else None, ckpt_path=checkpoint)
    return module.seen


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 1}], ids=["at an epoch's end", "after each step"])
@pytest.mark.parametrize("limit", [3, 2])
def test_every_checkpoint_resumes_a_plain_loops_stream(tmp_path, validates, saving, limit):
    plain, feed = new_feed(), new_feed()
    expected = [labels.tolist() for _ in range(EPOCHS) for _, labels in itertools.islice(plain, limit)]
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, **saving)
    assert fit(feed, validates, callbacks=[saver], limit_train_batches=limit) == expected
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) == EPOCHS * (limit if saving else 1)
    for checkpoint, resumed in zip(checkpoints, itertools.cycle([new_feed, lambda: feed])):
        assert fit(resumed(), validates, checkpoint, limit_train_batches=limit) == expected, checkpoint.name
