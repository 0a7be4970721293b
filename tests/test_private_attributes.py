"""Every private attribute of another library that the package uses is listed, and exists."""

import argparse
import ast
import importlib
import inspect
import re
import textwrap

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from lightning_lr.trainer.adapters import probe
from tests.harness import plain_optimizer
from tests.test_layers import PACKAGE, nodes


def module(name):
    return lambda: importlib.import_module(name)


class WithHyperparameters(LightningModule):
    def __init__(self, size=1):
        super().__init__()
        self.save_hyperparameters()


def constant_scheduler():
    return torch.optim.lr_scheduler.ConstantLR(plain_optimizer(1.0))


# Each name, with an object that must have it.
ON_OBJECTS = {
    **dict.fromkeys(["_foreach_add_", "_foreach_norm", "_foreach_zero_", "_utils"], module("torch")),
    **dict.fromkeys(["_get_module_state", "_insert_module_state"], module("torch.distributed._composable_state")),
    **dict.fromkeys(["_backward_hooks", "_post_accumulate_grad_hooks", "_version"], lambda: torch.ones(1)),
    "_module_state_mapping": module("torch.distributed._composable_state"),
    "_forward_cache": lambda: importlib.import_module("torchmetrics").MeanMetric(),
    "_get_sequence_number_for_group": lambda: torch.distributed.ProcessGroup,
    "_buffers": torch.nn.Module,
    "_flatten_dense_tensors": module("torch._utils"),
    "_get_default_store": module("torch.distributed.distributed_c10d"),
    "_hparams_initial": WithHyperparameters,
    "_iterator": lambda: DataLoader([]),
    "_optimizer_load_state_dict_pre_hooks": lambda: plain_optimizer(1.0),
    "_optimizer_step_post_hooks": lambda: plain_optimizer(1.0),
    "_option_string_actions": argparse.ArgumentParser,
    "_schedulers": lambda: torch.optim.lr_scheduler.ChainedScheduler([constant_scheduler()]),
    "_step_count": constant_scheduler,
    "_orig_mod": lambda: torch.compile(torch.nn.Linear(1, 1)),
    "_parse_loop_limits": module("lightning.pytorch.loops.utilities"),
    "_parser": lambda: importlib.import_module("lightning.pytorch.cli").LightningCLI,
    "_reset_state": lambda: torch.distributed.Reducer,
    "_schema": lambda: torch.ops.aten.add_.Tensor,
    "_reduce_lr": lambda: torch.optim.lr_scheduler.ReduceLROnPlateau,
    "_step_supports_amp_scaling": lambda: torch.optim.Adam([torch.ones(1)], fused=True),
    "_torchdynamo_orig_callable": lambda: torch.compile(lambda: None),
}
# FSDPStrategy needs a GPU. These names must be defined within the class of torch that is given.
IN_CLASSES = {
    **dict.fromkeys(["_local_shard", "_params", "_shapes"], ("_flat_param", "FlatParameter")),
    "_flat_param": ("fully_sharded_data_parallel", "FullyShardedDataParallel"),
    "_handle": ("_common_utils", "_FSDPState"),
}
OF_OTHER_LIBRARIES = {*ON_OBJECTS, *IN_CLASSES, "_fsdp_flattened"}


def defined_in(source):
    """The names that a class assigns, declares or defines. A comment, a text or a mere use does not count."""
    found = set()
    for node in ast.walk(ast.parse(textwrap.dedent(source))):
        if isinstance(node, ast.FunctionDef):
            found.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(node.id if isinstance(node, ast.Name) else node.attr)
    return found


def test_a_name_that_is_only_mentioned_is_not_defined():
    assert defined_in("class A:\n  a: int  # b\n  def c(self):\n    'd'\n    self.e = self.f") == {"a", "c", "e"}


@pytest.mark.parametrize("name", ON_OBJECTS)
def test_a_real_object_has_it(name):
    assert hasattr(ON_OBJECTS[name](), name)


def test_fsdp_has_its_names():
    for name, (path, cls) in IN_CLASSES.items():
        owner = getattr(importlib.import_module(f"torch.distributed.fsdp.{path}"), cls)
        assert name in defined_in(inspect.getsource(owner))
    importlib.import_module("torch.distributed.fsdp._common_utils")._set_fsdp_flattened(tensor := torch.ones(1))
    assert tensor._fsdp_flattened


def private_attributes(source):
    """Those used on anything but the package's own objects, as attributes or as text for `getattr` and `vars`."""
    attributes = [(path, node) for path, node in source if isinstance(node, ast.Attribute)]
    ours = {node.name for _, node in source if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for _, node in source if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {n.attr for _, n in attributes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    used = [(path, node.attr) for path, node in attributes]
    used += [(path, node.arg) for path, node in source if isinstance(node, ast.keyword) and node.arg]
    fragments = {part for _, node in source if isinstance(node, ast.JoinedStr) for part in node.values}
    texts = [(path, node) for path, node in source if isinstance(node, ast.Constant) and node not in fragments]
    used += [(path, node.value) for path, node in texts if type(node.value) is str]
    private = {(path, name) for path, name in used if re.fullmatch(r"_[a-z]\w*", name)}
    return {(path, name) for path, name in private if name not in ours and not name.startswith("_lightning_lr")}


def test_the_check_sees_attributes_that_are_written_or_reached_through_text():
    code = "loop._steps += 1; self._own = getattr(loop, '_a', vars(loop)['_b']); getattr(self, '_own')"
    found = private_attributes([("file", node) for node in ast.walk(ast.parse(code))])
    assert {name for _, name in found} == {"_steps", "_a", "_b"}


def test_every_private_attribute_is_listed_and_lightnings_are_kept_in_their_files():
    conventions = {"_replace", "_asdict", "_repr_png_", "_target_", "_partial_"}  # Of Python, IPython and Hydra.
    probed = {name for paths in probe.NEEDS.values() for path in paths for name in path.split(".") if name[0] == "_"}
    source = [(path, node) for path, node in nodes(PACKAGE) if path.name not in ("pickles.py", "probe.py")]
    found = {(path, name) for path, name in private_attributes(source) if name not in conventions}
    lightnings = {(path, name) for path, name in found if name not in OF_OTHER_LIBRARIES}
    assert {name for _, name in lightnings} == probed - {"_model"}  # We use that name too.
    assert {name for _, name in found} >= OF_OTHER_LIBRARIES - {"_buffers"}  # We use that name too.
    assert {path.parent.name for path, _ in lightnings} == {"adapters", "workarounds"}
