"""Drop-in classes for five other libraries, each a translation to a schedule."""

from lightning_lr.compat import detectron, fairseq, paddle, timm, transformers

__all__ = ["detectron", "fairseq", "paddle", "timm", "transformers"]
