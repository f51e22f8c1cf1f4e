"""The differential test of "keeps results": python -m benchmarks.promises [COUNT [FIRST_SEED]]"""

import sys
import tempfile
from collections import Counter

from tests.support.differential import ANSWERS, judge
from tests.support.generated import generated
from tests.support.notebook import Notebook


def main(count=1000, first=0):
    tally, edits, changing = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder, Notebook(folder) as notebook:
        for seed in range(first, first + count):
            outcome = judge(notebook, seed)
            tally.update(found=outcome.has_finding, yes=outcome.has_yes, faulty=bool(outcome.faults))
            edits += outcome.edits
            changing += outcome.changing_edits
            tally.update(everyday=outcome.is_everyday, everyday_yes=outcome.is_everyday and outcome.has_yes)
            if outcome.faults or (outcome.is_everyday and not outcome.has_yes):
                print(f"--- seed {seed}: {outcome.faults or 'no yes'}", *generated(seed)[0][1:], sep="\n", flush=True)
    print(
        f"{count} notebooks: {tally['found']} got a finding, {tally['yes']} a yes, and {tally['faulty']} a fault."
        f" Of {tally['everyday']} with everyday parts alone, {tally['everyday_yes']} got a yes."
    )
    for answer in ANSWERS.values():
        print(f"{edits[answer]} edits said {answer}, and {changing[answer]} of them changed the numbers or raised.")
    return int(tally["faulty"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
