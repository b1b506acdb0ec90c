"""Of a long list of like cases `make test` runs a part, and `make sweeps` the rest."""

import pytest


def sampled(cases, every):
    marks = [(), *[pytest.mark.sweep] * (every - 1)]
    return [pytest.param(case, marks=marks[at % every]) for at, case in enumerate(cases)]
