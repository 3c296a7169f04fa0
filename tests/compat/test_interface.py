"""Everything that the first release offered is still offered. Additions are free.

A failure here means that a user's script, client or dashboard would break, so mend the code. To
hold more, add a case and run record.py, which takes the expected facts from the release itself.
"""

import json

import pytest

from tests.compat.facts import concise
from tests.compat.program import Program
from tests.compat.record import INTERFACE, PARTS


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_lost_or_retyped(part, tmp_path):
    observed = PARTS[part](Program(), tmp_path)
    losses = []
    for case, recorded in json.loads(INTERFACE.read_text())[part].items():
        found = observed.get(case, set())
        if lost := sorted(set(recorded) - found):
            losses.append(f"{case}\n  lost: {lost}\n  now:  {concise(found)}")
    if losses:
        pytest.fail("\n".join(losses), pytrace=False)
