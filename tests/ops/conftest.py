"""Each random case of a `guarded` test is counted, and must leave the bytes around its arguments alone."""

import functools
from collections import Counter

import pytest
from hypothesis import Phase, settings

from .. import support

# Over 10,000 cases on one device. A failure is not shrunk, which can take minutes.
settings.register_profile(
    "ten-thousand", settings.get_profile("seeded"), max_examples=550, phases=(Phase.explicit, Phase.generate)
)
COUNTED = "counted: "  # how the name of a recorded property starts, if the summary is to add it up


@pytest.fixture
def count(record_property):
    counts = Counter()
    yield counts
    for what, number in counts.items():
        record_property(COUNTED + what, number)


@pytest.fixture(autouse=True)
def guarded_arguments(request, monkeypatch, count):
    handle = getattr(request.function, "hypothesis", None)
    if handle is None or "guarded" not in request.fixturenames:
        return
    inner, parameters = handle.inner_test, request.node.callspec.params

    @functools.wraps(inner)
    def case(*args, **kwargs):
        with support.watching_surroundings():
            inner(*args, **kwargs)
        count[f"random cases passed with guard bytes on {parameters.get('device') or parameters['gpu']}"] += 1

    monkeypatch.setattr(handle, "inner_test", case)


def pytest_terminal_summary(terminalreporter):
    totals = Counter()
    for report in terminalreporter.stats.get("", ()):  # setups and teardowns that passed
        if getattr(report, "when", None) == "teardown":
            totals.update({name: number for name, number in report.user_properties if name.startswith(COUNTED)})
    for name, number in sorted(totals.items()):
        terminalreporter.write_line(f"{number:,} {name.removeprefix(COUNTED)}")
