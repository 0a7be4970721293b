"""Steering files that cannot always be read. The server runs in the test's own process."""

import http.server
import itertools
import pickle
import threading
import traceback
import warnings
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf

from lightning_lr import Constant, Cooldown, ScheduleCallback, ScheduleMixin, preview
from lightning_lr.__main__ import main
from lightning_lr.cli import ScheduleCLI
from lightning_lr.demo import DemoModel
from tests.harness import Toy, at_step, fit, loader, rates, told, trainer_with


@pytest.fixture
def served():
    """One file, behind a redirect whose signature changes at every request."""
    signatures = itertools.count()

    class File(http.server.BaseHTTPRequestHandler):
        status, body, version = 200, b"0.5\n", "1"

        def do_HEAD(self):
            self.send_response(self.status if "?" in self.path else 302)
            self.send_header("Location", f"/file?signature={next(signatures)}")
            self.send_header("Content-Length", str(len(self.body)))
            self.send_header("ETag", self.version)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), File) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        File.url = f"http://127.0.0.1:{server.server_port}/file"
        yield File
        server.shutdown()


def setting(step, file, name, value):
    return at_step(step, lambda _: setattr(file, name, value))


def cooling_on(path):
    return ScheduleCallback(Constant(), cooldown=Cooldown(2, shape="linear", trigger_file=path))


def test_a_failed_look_is_one_warning_and_a_later_retry(served):
    served.status, rule = 503, ScheduleCallback(Constant(), scale_file=served.url)
    changes = setting(15, served, "status", 200), setting(25, served, "version", "2")
    with pytest.warns(UserWarning, match="looks again") as caught:
        assert rates(rule, *changes, max_steps=32) == [1] * 30 + [0.5] * 2
    assert len(told(caught)) == 1


@pytest.mark.parametrize("first_status", [200, 503])
def test_an_old_trigger_file_starts_no_cooldown_until_it_is_touched(served, first_status):
    served.status = first_status
    changes = [setting(step, served, "status", status) for step, status in ((5, 200), (15, 503), (25, 200))]
    with pytest.warns(UserWarning, match="looks again"):
        seen = rates(cooling_on(served.url), *changes, setting(35, served, "version", "2"), max_steps=60)
    assert seen == [1] * 41 + [0.5]


def test_a_trigger_file_that_appears_starts_the_cooldown(served):
    served.status = 404
    assert rates(cooling_on(served.url), setting(5, served, "status", 200), max_steps=30) == [1] * 11 + [0.5]


@pytest.mark.parametrize("rule", [lambda path: ScheduleCallback(Constant(), scale_file=path), cooling_on])
def test_a_folder_is_refused(rule):
    Path("folder").mkdir()
    with pytest.raises(ValueError, match="is a folder"):
        fit(rule("folder"), max_steps=22)


class Saving(ScheduleMixin, Toy):
    def __init__(self, cooldown):
        super().__init__()
        self.save_hyperparameters("cooldown")


@pytest.mark.parametrize("status", [200, 500])
def test_no_secret_of_a_url_is_logged_or_shown(served, status, said):
    served.status, url = status, served.url.replace("//", "//user:SECRET@") + "?token=SECRET"
    cooldown = Cooldown(2, trigger_file=url)
    rule = ScheduleCallback(cooldown=cooldown, scale_file=url)
    loggers = [CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(rule, max_steps=12, logger=loggers)
        fit(model=Saving(cooldown), max_steps=12, logger=[CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")])
        for node in ({"_target_": "lightning_lr.Cooldown", "length": 2, "trigger_file": url}, cooldown.to_dict()):
            for model in (Saving(node), Saving(OmegaConf.create(node))):
                fit(model=model, max_steps=2, logger=[CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")])
                assert model.hparams.cooldown == node
        shown = preview(trainer_with(rule, max_steps=12), Toy(), loader(4))
    files = [path.read_text(errors="replace") for path in Path("logs").rglob("*") if path.is_file()]
    everything = "".join([*files, *said, *told(caught), repr(rule), repr(rule.events), repr(shown)])
    assert "@127.0.0.1" in everything
    assert "SECRET" not in everything
    assert pickle.loads(pickle.dumps(rule)).cooldown.trigger_file == url


@pytest.mark.parametrize("status", [404, 500])
def test_no_error_shows_a_secret(served, status, capsys):
    served.status, url = status, f"{served.url}?token=SECRET"
    assert main(["explain", url]) == 1
    assert "SECRET" not in capsys.readouterr().err
    attempts = [
        lambda: fit(cooling_on("unknown://user:SECRET@host/stop"), max_steps=2),
        lambda: Cooldown(2, trigger_file=[url]),
        lambda: ScheduleCallback(scale_file=url.encode()),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"\*\*\*") as error:
            attempt()
        assert "SECRET" not in str(error.value)


def test_no_traceback_of_preview_or_the_cli_shows_a_secret(capsys):
    url = "memory://host/stop?token=SECRET"
    flags = ["--trainer.max_steps=2", "--cooldown.length=2", "--cooldown.end_factor=-1"]
    callback = f"{{class_path: lightning_lr.ScheduleCallback, init_args: {{scale_file: '{url}', peak: -1}}}}"
    attempts = [
        lambda: preview(trainer_with(ScheduleCallback(), max_steps=2), Toy(), loader(4), ckpt_path=url),
        lambda: ScheduleCLI(DemoModel, args=["fit", *flags, f"--cooldown.trigger_file={url}"]),
        lambda: ScheduleCLI(DemoModel, args=["fit", f"--trainer.callbacks+={callback}"]),
    ]
    for attempt in attempts:
        with pytest.raises((FileNotFoundError, SystemExit, ValueError)) as error:
            attempt()
        assert "SECRET" not in "".join(traceback.format_exception(error.value)) + capsys.readouterr().err


def test_no_text_of_the_scale_file_is_saved():
    Path("mistaken").write_text("SECRET")
    trainer = fit(ScheduleCallback(scale_file="mistaken"), max_steps=2)
    trainer.save_checkpoint("saved.ckpt")
    assert b"SECRET" not in Path("saved.ckpt").read_bytes()
