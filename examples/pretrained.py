"""Fine-tunes a pretrained encoder to tell which module of Python's standard library a docstring comes from.

    python examples/pretrained.py fit --config examples/pretrained.yaml

It finds its own peak rate, survives bad batches, and ends when its token budget is spent. Kill it at any time, and
run the same command again: it goes on from its last checkpoint, with no new search. It needs `transformers`.
"""

import ast
import sysconfig
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_lr import param_groups
from lightning_lr.cli import ScheduleCLI

ENCODER, CLASSES = "sentence-transformers/all-MiniLM-L6-v2", 8


class Docstrings(LightningDataModule):
    def __init__(self, batch_size: int = 16, max_tokens: int = 16):
        super().__init__()
        self.batch_size, self.max_tokens = batch_size, max_tokens

    def setup(self, stage):
        modules = {}
        for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            functions = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)]
            modules |= dict.fromkeys(filter(None, map(ast.get_docstring, functions)), file.stem)
        names = [name for name, _ in Counter(modules.values()).most_common(CLASSES)]
        examples = [(text, names.index(name)) for text, name in modules.items() if name in names]
        self.train, self.val = random_split(examples, [0.8, 0.2], torch.Generator().manual_seed(0))
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def collate(self, examples):
        texts, labels = zip(*examples, strict=True)
        tokens = self.tokenizer(texts, max_length=self.max_tokens, truncation=True, padding=True, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.val, self.batch_size, collate_fn=self.collate)


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=CLASSES).train()
        self.encoder.base_model.embeddings.requires_grad_(False)

    def training_step(self, batch):
        return self.encoder(**batch).loss

    def validation_step(self, batch):
        output, labels = self.encoder(**batch), batch["labels"]
        accuracy = (output.logits.argmax(1) == labels).float().mean()
        self.log_dict({"val_loss": output.loss, "val_acc": accuracy}, prog_bar=True, batch_size=len(labels))

    def configure_optimizers(self):
        return torch.optim.AdamW(param_groups(self, lr=2e-5, weight_decay=0.01))  # The rate is only a first guess.


if __name__ == "__main__":
    cli = ScheduleCLI(Classifier, Docstrings, save_config_kwargs={"overwrite": True})
    print(f"Validation accuracy: {cli.trainer.callback_metrics['val_acc']:.1%}")
