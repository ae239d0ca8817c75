"""The helpers that every adapter uses to tell a set-up fault from a crash."""

import pytest

from stepcheck import AdapterError
from stepcheck_adapters.api_drift import calling, importing


def test_a_missing_engine_says_how_to_get_it():
    with (
        pytest.raises(AdapterError, match=r"not installed.*engine-env no_such_engine 1\.0"),
        importing("no_such_engine", "1.0"),
    ):
        pass


def test_an_engine_that_does_not_import_names_what_is_missing():
    with pytest.raises(AdapterError, match=r"no_such_name.*1\.0 is known"), importing("os", "1.0"):
        from os import no_such_name  # noqa: F401


@pytest.mark.parametrize("error", [TypeError, AttributeError, AssertionError])
def test_an_error_raised_outside_the_adapters_passes_through(error):
    with pytest.raises(error), calling("an engine"):
        raise error
