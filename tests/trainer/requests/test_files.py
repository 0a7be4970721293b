"""Steering files that cannot always be read. The server runs in the test's own process."""

import http.server
import itertools
import threading
from pathlib import Path

import pytest

from lightning_lr import Constant, Cooldown, ScheduleCallback
from tests.harness import Toy, at_step, close, rates, told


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
    with pytest.warns(UserWarning, match="looks again") as caught:
        assert rates(rule, setting(25, served, "status", 200), max_steps=32) == [1] * 30 + [0.5] * 2
    assert len(told(caught)) == 1


@pytest.mark.parametrize("first_status", [200, 503])
def test_an_old_trigger_file_starts_no_cooldown_until_it_is_touched(served, first_status):
    served.status = first_status
    changes = [setting(step, served, "status", status) for step, status in ((5, 200), (15, 503), (25, 200))]
    with pytest.warns(UserWarning, match="is there already|looks again"):
        seen = rates(cooling_on(served.url), *changes, setting(35, served, "version", "2"), max_steps=60)
    assert seen == [1] * 41 + [0.5]


def test_a_trigger_file_that_appears_starts_the_cooldown(served):
    served.status = 404
    assert rates(cooling_on(served.url), setting(5, served, "status", 200), max_steps=30) == [1] * 11 + [0.5]


def test_a_factor_that_looks_like_a_rate_is_told():
    Path("scale").write_text("3e-4\n")
    with pytest.warns(UserWarning, match="makes it 3e-07"):
        seen = rates(ScheduleCallback(Constant(), scale_file="scale"), model=Toy([1e-3]), max_steps=1)
    assert seen == close([3e-7])


@pytest.mark.parametrize("rule", [lambda path: ScheduleCallback(Constant(), scale_file=path), cooling_on])
def test_a_folder_is_told_and_steers_nothing(rule):
    Path("folder").mkdir()
    with pytest.warns(UserWarning, match="is a folder"):
        assert rates(rule("folder"), at_step(3, lambda _: Path("folder/new").touch()), max_steps=22) == [1] * 22
