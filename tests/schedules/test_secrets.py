import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_lr import Cooldown, ScheduleCallback
from lightning_lr.schedules.checks import brief
from lightning_lr.schedules.secrets import hide_in_path, hide_in_text

AROUND = st.text(string.ascii_lowercase + string.punctuation, max_size=60)
SECRET = st.builds("{}SECRET{}".format, AROUND, AROUND)


@given(
    st.sampled_from(["http://", "s3://", "simplecache::https://", "http:/"]),
    st.just("") | SECRET.map("user:{}@".format),
    st.sampled_from(["host/stop", "host:8080/a@b/stop"]),
    st.just("") | SECRET.map("?token={}".format),
)
def test_neither_a_password_nor_a_query_is_shown(scheme, password, address, query):
    url = scheme + password + address + query
    rule = ScheduleCallback(cooldown=Cooldown(2, trigger_file=url), scale_file=url)
    assert "SECRET" not in hide_in_text(f"A look at {url} failed.") + brief([url]) + repr(rule)


@pytest.mark.parametrize(
    "path", ["runs/what?.txt", "me@home/stop", "C:/me@home/stop", "s3://bucket/stop", "hf://org/model@main/stop"]
)
def test_a_path_without_a_secret_stays_whole(path):
    assert hide_in_path(path) == hide_in_text(path) == path


def test_the_host_and_the_path_stay():
    assert hide_in_text("See 'http://me:pw@host/stop?a=b'.") == "See 'http://***@host/stop?***'."
