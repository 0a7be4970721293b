"""Helps a preview and a trial to fit a copy of the model, and to leave the process as they found it."""

import contextlib
import copy
import importlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, StochasticWeightAveraging, Timer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lr.trainer.adapters import other_callbacks
from lightning_lr.trainer.adapters.other_callbacks import is_a
from lightning_lr.trainer.options import RuleOptions, specs_in

NO_STEP = "This fit would train no step: check the Trainer's limits and the loader's length."
_SHAPE_THE_PLAN = (GradientAccumulationScheduler, Timer, StochasticWeightAveraging, BaseFinetuning)


def package_of(trainer: Trainer) -> Any:
    """Return the package of a Trainer: `lightning.pytorch` or `pytorch_lightning`. Their classes do not mix."""
    base = next(cls for cls in other_callbacks.under_both_names(Trainer) if isinstance(trainer, cls))
    return importlib.import_module(base.__module__.removesuffix(".trainer.trainer"))


def shaping_the_plan(trainer: Trainer) -> list[Callback]:
    callbacks = other_callbacks.callbacks_of(trainer)
    return [c for c in callbacks if isinstance(c, RuleOptions) or any(is_a(c, cls) for cls in _SHAPE_THE_PLAN)]


def options_like(real: Trainer, first: Callback) -> dict[str, Any]:
    """Return arguments for a Trainer that has the plan of the real one, and none of its output."""
    from_module = [callback for callback, spec in specs_in(real) if spec.origin in ("mixin", "helper")]
    scheduled = other_callbacks.find(real, GradientAccumulationScheduler) is not None
    shared = {id(real): real, id(real.lightning_module): real.lightning_module}  # A callback holds the module's `log`.
    return {
        "callbacks": [first, *(copy.deepcopy(c, dict(shared)) for c in shaping_the_plan(real) if c not in from_module)],
        "max_epochs": real.max_epochs,
        "max_steps": real.max_steps,
        "limit_train_batches": real.limit_train_batches,
        "accumulate_grad_batches": 1 if scheduled else real.accumulate_grad_batches,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def own_copy(loaders: Any) -> Any:
    """Copy a `CombinedLoader`, because Lightning writes into it."""
    return copy.copy(loaders) if is_a(loaders, CombinedLoader) else loaders


def spare_loaders(source: Any, *hooks: str) -> None:
    """Make these hooks of a copied module or datamodule return their own `CombinedLoader`."""
    for name in hooks:
        hook = getattr(source, name)
        if not (hook.__module__ or "").startswith(("lightning.", "pytorch_lightning.")) or name in vars(source):
            setattr(source, name, lambda hook=hook: own_copy(hook()))


@contextlib.contextmanager
def unnoticed(*, uses_cuda: bool) -> Iterator[None]:
    """Silence Lightning, and put the random state back. Ctrl-C stays a KeyboardInterrupt.

    Reading the random state of CUDA would start it, so that is done only if it is used or has started.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.root.manager.disable, logging.INFO))
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)  # After one Ctrl-C, Lightning ignores the rest.
        random_state = isolate_rng(include_cuda=uses_cuda or torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
        random_state.__enter__()
        stack.callback(random_state.__exit__, None, None, None)  # Told of an error, it would restore nothing.
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
