from jupyter_gpumem.probes.scan.paths import routes
from tests.support.kernel import MIB


def test_paths_say_when_their_time_ran_out():
    block = b"x" * MIB
    holder = {"outer": {"inner": block}}
    found, truncated = routes(holder, {id(block)}, [], budget_s=60)
    assert [[step.key for step in steps] for steps, _ in found] == [["outer", "inner"]] and not truncated
    assert routes(holder, {id(block)}, [], budget_s=0).truncated
