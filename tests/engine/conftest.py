import pytest
from helpers.bounds import assert_in_bounds

from mnistlm.engine.runtime.linker import LinkedPlan


@pytest.fixture(autouse=True)
def check_bounds_when_linking(monkeypatch):
    """Check the offset tables of every plan that these tests link."""
    link = LinkedPlan.__init__

    def check_and_link(self, plan):
        assert_in_bounds(plan)
        link(self, plan)

    monkeypatch.setattr(LinkedPlan, "__init__", check_and_link)
