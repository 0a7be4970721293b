import pytest

from lightning_lr import WSD, Chain, Constant, Cosine, Linear, Plateau, ScheduleCallback
from tests.harness import AdamW, Toy, checkpoint_at, close, every_step, fit, rates, says, used


def resumed(path, schedule, match="plan differs", peak=1.0, max_steps=20, extra=(), model=None, **options):
    """The rate at each step. The change is told: in a line if `on_change` is given, and otherwise in a warning."""
    with says(match) if "on_change" in options else pytest.warns(UserWarning, match=match):
        values = rates(
            ScheduleCallback(schedule, **options), *extra, model=model or Toy([peak]), max_steps=max_steps, ckpt=path
        )
    return dict(enumerate(values, max_steps - len(values)))


@pytest.fixture
def halfway():
    return checkpoint_at(5, ScheduleCallback(Linear()), max_steps=10)


@pytest.mark.parametrize(
    ("on_change", "formula", "message"),
    [
        ("follow", lambda t: 1 - t / 20, "length was 10 steps and is 20 steps.*lr was 0.5 and is now 0.75"),
        ("smooth", lambda t: 0.5 * (20 - t) / 15, "lr was 0.5 and is now 0.5"),
        ("keep", lambda t: max(1 - t / 10, 0), "ends at step 10, and holds 0 from there"),
    ],
)
def test_an_extended_run_and_its_own_resume(halfway, on_change, formula, message):
    values = resumed(halfway, Linear(), message, on_change=on_change, extra=[every_step("again")])
    assert values == close({t: formula(t) for t in range(5, 20)})
    if on_change == "keep":
        again = list(resumed("again/step=7.ckpt", Linear(), on_change="keep").values())
    else:
        again = rates(ScheduleCallback(Linear(), on_change=on_change), max_steps=20, ckpt="again/step=7.ckpt")
    assert again == list(values.values())[2:]


@pytest.mark.parametrize(
    ("on_change", "expected"), [("follow", [0.05, 0.04]), ("smooth", [0.5, 0.4]), ("keep", [0.5, 0.4])]
)
def test_a_lower_peak(halfway, on_change, expected):
    values = resumed(halfway, Linear(), "peak of lr was 1 and is 0.1", 0.1, 10, on_change=on_change)
    assert [values[5], values[6]] == close(expected)


def test_one_warning_names_every_difference(halfway):
    message = r"Linear\(\) and is Cosine\(\); the length .*; the peak .*; the plateau rule was None and is Plateau\(\)"
    assert resumed(halfway, Cosine(), message, 0.1, plateau=Plateau())[10] == close(0.05)


def test_smooth_reaches_the_new_plans_end(halfway):
    values = resumed(halfway, Linear(end_factor=0.2, length=15), on_change="smooth")
    assert [values[t] for t in (5, 10, 15, 19)] == close([0.5, 0.35, 0.2, 0.2])
    values = resumed(halfway, Constant(), peak=0.2, on_change="smooth")
    assert [values[t] for t in (5, 10, 15)] == close([0.5, 0.4, 0.3])


def test_smooth_within_the_warmup_does_not_overshoot():
    path = checkpoint_at(2, ScheduleCallback(Constant(warmup="40%")), max_steps=10)
    values = resumed(path, Constant(warmup="40%"), on_change="smooth")
    assert [values[t] for t in (2, 5, 8, 9)] == close([0.5, 0.75, 1, 1])


@pytest.mark.parametrize("wrap", [lambda schedule: schedule, lambda schedule: Chain([schedule]) * Constant()])
def test_a_warmup_that_has_ended_keeps_its_length(wrap):
    schedule = wrap(Linear(warmup="20%"))
    path = checkpoint_at(3, ScheduleCallback(schedule), max_steps=10)
    values = resumed(path, schedule, "keeps its 2 steps", max_steps=40, extra=[every_step("again")])
    assert values == close({t: (40 - t) / 38 for t in range(3, 40)})
    assert rates(ScheduleCallback(schedule), max_steps=40, ckpt="again/step=5.ckpt") == list(values.values())[2:]


@pytest.mark.parametrize("on_change", ["follow", "smooth"])
def test_wsd_extended_in_its_stable_phase(on_change):
    schedule = WSD("20%", "linear", warmup="10%")
    values = resumed(checkpoint_at(5, ScheduleCallback(schedule), max_steps=10), schedule, on_change=on_change)
    assert list(values.values()) == [1] * 12 + [0.75, 0.5, 0.25]


def test_smooth_after_the_end_names_follow():
    path = checkpoint_at(10, ScheduleCallback(Cosine(end_factor=0.1)), max_steps=10)
    with pytest.raises(ValueError, match='already decayed.*on_change="follow"'):
        fit(ScheduleCallback(Cosine(end_factor=0.1), on_change="smooth"), max_steps=20, ckpt=path)


def test_a_longer_run_is_no_change_to_a_schedule_without_an_end():
    path = checkpoint_at(5, ScheduleCallback(Constant(warmup=2)), max_steps=10)
    assert rates(ScheduleCallback(Constant(warmup=2)), max_steps=20, ckpt=path) == [1] * 15


class TwoMetrics(Toy):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": 1.0, "other": 5.0}, batch_size=1)


@pytest.mark.filterwarnings("ignore:lightning_lr. The mode for")
@pytest.mark.parametrize(
    ("change", "at_12"), [({"monitor": "other"}, 0.5), ({"mode": "max"}, 0.5), ({"factor": 0.1}, 0.05)]
)
def test_a_new_monitor_or_mode_resets_the_best_and_cuts_are_kept(change, at_12):
    settings = {"factor": 0.5, "patience": 0}
    path = checkpoint_at(9, ScheduleCallback(plateau=Plateau(**settings)), max_steps=12)
    values = resumed(path, None, "plateau rule was", model=TwoMetrics(), plateau=Plateau(**settings | change))
    assert [values[9], values[12]] == close([0.5, at_12])


def test_a_new_monitor_that_is_not_logged_is_an_error():
    path = checkpoint_at(5, ScheduleCallback(plateau=Plateau()), max_steps=20)
    with pytest.raises(ValueError, match="'typo', which was not logged"):
        resumed(path, None, plateau=Plateau("typo"))


def test_a_new_lr_scale_is_a_new_peak(halfway):
    class Scaled(Toy):
        def groups(self):
            return [group | {"lr_scale": 0.5} for group in super().groups()]

    assert resumed(halfway, Linear(), "was 1 and is 0.5", max_steps=10, model=Scaled())[5] == 0.25


def test_the_optimizers_moments_are_kept():
    class Adaptive(Toy):
        def configure_optimizers(self):
            return AdamW(self.groups())

    path, model = checkpoint_at(5, ScheduleCallback(Linear()), model=Adaptive(), max_steps=10), Adaptive([0.1])
    resumed(path, Cosine(), model=model)
    assert model.trainer.optimizers[0].state[model.weights[0]]["step"] == 20


def test_a_restart_runs_the_launched_schedule_over_what_is_left(said):
    def restart():
        return ScheduleCallback(Linear(warmup=2), on_change="restart")

    ended = checkpoint_at(10, ScheduleCallback(Constant()), model=Toy(peaks=[0.1]), max_steps=10)
    again = fit(restart(), every_step("again"), model=Toy(peaks=[0.5]), ckpt=ended, max_steps=16)
    assert "starts again from here" in " ".join(said)
    expected = [0.1, 0.3, 0.5, 0.375, 0.25, 0.125]
    assert used(again.optimizers[0]) == close(expected)
    for step in (11, 13):
        resumed = rates(restart(), model=Toy(peaks=[0.5]), ckpt=f"again/step={step}.ckpt", max_steps=16)
        assert resumed == close(expected[step - 10 :])
