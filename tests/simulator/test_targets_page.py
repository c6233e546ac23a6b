import pytest

from kernel_src import report


@pytest.mark.slow
def test_the_page_is_current():
    assert report.PAGE.read_text() == report.current_page(), "run `python -m kernel_src.report`"
