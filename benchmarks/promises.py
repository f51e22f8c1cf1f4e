"""The differential test of "keeps results": python -m benchmarks.promises [COUNT [FIRST_SEED]]"""

import sys
import tempfile
from collections import Counter

from tests.support.differential import judge
from tests.support.generated import generated
from tests.support.notebook import Notebook


def main(count=1000, first=0):
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder, Notebook(folder) as notebook:
        for seed in range(first, first + count):
            outcome = judge(notebook, seed)
            tally.update(found=outcome.has_finding, yes=outcome.has_yes, false=bool(outcome.faults))
            tally.update(everyday=outcome.is_everyday, everyday_yes=outcome.is_everyday and outcome.has_yes)
            if outcome.faults or (outcome.is_everyday and not outcome.has_yes):
                print(f"--- seed {seed}: {outcome.faults or 'no yes'}", *generated(seed)[0][1:], sep="\n", flush=True)
    print(
        f"{count} notebooks: {tally['found']} got a finding, {tally['yes']} a yes, and {tally['false']} a false one."
        f" Of {tally['everyday']} with everyday parts alone, {tally['everyday_yes']} got a yes."
    )
    return int(tally["false"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
