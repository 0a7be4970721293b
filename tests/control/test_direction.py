import pytest

from lightning_lr import Constant, Plateau, ScheduledLR
from lightning_lr.control.direction import infer_direction
from tests.harness import current, plain_optimizer

NAMES = {
    "max": [
        "val_acc",
        "valAcc",
        "val/top1",
        "acc@5",
        "val/mAP50",
        "MulticlassF1Score",
        "val_mIoU",
        "eval_rougeL",
        "top1-acc",
    ],
    "min": ["val_loss", "dice_loss", "valLoss", "val_logloss", "top1_error", "val/RMSE", "test_wer"],
    None: ["score", "neg_loss", "acceleration", "heatmap", "val_dice_ce", "val_iou_l1", "val_1-acc", "val_acc_gap"],
}


@pytest.mark.parametrize(("name", "mode"), [(name, mode) for mode, names in NAMES.items() for name in names])
def test_by_name(name, mode):
    assert getattr(infer_direction(name), "mode", None) == mode


def test_in_a_plain_loop():
    scheduler = ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau("val_acc", patience=0))
    for reading in (0.1, 0.2, 0.3, 0.3):
        scheduler.observe(reading)
    assert current(scheduler.optimizer) == [0.1]


def test_a_metric_of_no_known_direction_that_only_rises_is_told_before_the_first_cut():
    scheduler = ScheduledLR(plain_optimizer(1.0), Constant(), plateau=Plateau("score", patience=1))
    scheduler.observe(0.3)
    scheduler.observe(0.4)
    with pytest.warns(UserWarning, match="has only risen"):
        scheduler.observe(0.5)
