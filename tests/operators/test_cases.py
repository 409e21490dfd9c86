import pytest

from tests.operators.harness import NAMESPACES, all_cases
from wgtorch.ops.core.registry import OPERATORS


@pytest.mark.parametrize(
    ("case", "precision"),
    [(case, precision) for case in all_cases() for precision in case.precisions],
    ids=str,
)
def test_matches_torch(case, precision, device, pytestconfig):
    case.check(device, precision, pytestconfig.getoption("--slow"))


def test_every_operator_has_a_case():
    # Tests of registration add operators of their own, under other namespaces.
    built_in = {name for name in OPERATORS if name.startswith(NAMESPACES)}
    assert sorted(built_in - {case.name for case in all_cases()}) == []
