import pytest

from tests.advisor.common import SETUP, TRAIN, only_finding, play_late

EVALUATE = "with torch.no_grad():\n    answers = [net(x).argmax(1) for x, _ in batches]"
HOOKS = {
    "closure for each layer": ("taps", """
        taps = collections.defaultdict(list)
        def tap(name):
            def hook(module, inputs, output):
                taps[name].append(output.detach())
            return hook
        for name, layer in net.named_children():
            layer.register_forward_hook(tap(name))  # <-
        """, TRAIN),
    "method, read only at its end": ("cam.maps", """
        class Cam:
            def __init__(self, layer):
                self.maps = []
                layer.register_full_backward_hook(self.save)  # <-
            def save(self, module, inward, outward):
                self.maps.append(outward[0].clone())
            def __call__(self, x):
                net(x).sum().backward()
                return self.maps[-1].mean().item()
        cam = Cam(net[1])
        """, "heat = [cam(x) for x, _ in batches]"),
    "callable object, forgotten": ("saver.outputs", """
        class Saver:
            def __init__(self):
                self.outputs = []
            def __call__(self, module, inputs, output):
                self.outputs.append(output.numpy())
        saver = Saver()
        handle = net[0].register_forward_hook(saver)  # <-
        """, EVALUATE),
    "partial": ("kept", """
        kept = []
        def keep(store, module, inputs, output):
            store.append(output.detach())
        net[0].register_forward_hook(functools.partial(keep, kept))  # <-
        """, TRAIN),
    "on a weight": ("grads", """
        grads = []
        net[0].weight.register_hook(lambda g: grads.append(g.repeat(32, 1)))  # <-
        """, TRAIN),
    "registered on each run": ("seen", *["""
        seen = []
        net[0].register_forward_hook(lambda module, inputs, output: seen.append(output.clone()))  # <-
        with torch.no_grad():
            for x, _ in batches[:7]:
                net(x)
        total = sum(it.sum() for it in seen)
        """] * 3),
    "registered on each call": ("net[0]._forward_hooks", """
        def features(x):
            found = {}
            def hook(module, inputs, output):
                found["out"] = output.clone()
            net[0].register_forward_hook(hook)  # <-
            with torch.no_grad():
                net(x)
            return found["out"].mean().item()
        """, "means = [features(x) for x, _ in batches]"),
}  # fmt: skip


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_keeps_collecting_is_named(notebook, name):
    holder, *cells = HOOKS[name]
    played = notebook.play(SETUP, *cells)
    only_finding(played, "hook-leak", holder)
    assert "hook-leak" in played.shown


PEEK = """
seen = []
net[1].register_forward_hook(lambda module, inputs, output: seen.append(output))  # <-
net(batches[0][0])
print(seen[0].shape)
"""


def test_the_fix_removes_the_hook_in_the_source_and_in_the_kernel(notebook):
    played = notebook.play(SETUP, PEEK, TRAIN)
    fix = only_finding(played, "hook-leak", "seen")["fixes"][0]
    assert notebook.play(fix["run"], TRAIN).report["findings"] == []
    assert notebook.value("len(seen)") == 2
    assert notebook.play_fixed(played, fix).warnings == []
    assert notebook.value("len(seen)") == 1


def test_a_hook_is_found_after_a_late_load(notebook):
    only_finding(play_late(notebook, PEEK, TRAIN), "hook-leak", "seen")


COLLECT = """
features = []
handle = net[1].register_forward_hook(lambda module, inputs, output: features.append(output))
with torch.no_grad():
    for x, _ in batches:
        net(x)
"""


@pytest.mark.parametrize("rest", ["", "handle.remove()", "spread = torch.cat(features).std()"])
def test_a_hook_that_collects_features_is_no_warning(notebook, rest):
    assert notebook.play(SETUP, COLLECT + rest).warnings == []


SCALE = "def halve(module, inputs, output): return output / 2\nnet[1].register_forward_hook(halve)"
LOOKS = {
    "alone": ("pass", PEEK),
    "beside a hook that the model needs": (SCALE, PEEK),
    "at gradients": ("pass", """
        seen = collections.deque()
        def save(module, inward, outward): seen.append(outward[0].clone())
        net[1].register_full_backward_hook(save)  # <-
        out = net(batches[0][0])
        out.sum().backward()
        print(seen[0].shape)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOKS)
def test_removing_a_hook_changes_only_what_it_collects(notebook, name):
    played = notebook.play(SETUP, *LOOKS[name], TRAIN)
    fix, results = played.first["fixes"][0], "_fingerprint([net, seen[0], net.eval()(batches[0][0])])"
    assert fix["keeps_results"] is False and "gets nothing from later passes" in fix["reason"]
    before = notebook.value(results)
    notebook.follow(fix, played.cells)
    assert notebook.value(results) == before and notebook.value("len(seen)") == 2
    assert notebook.play_fixed(played, fix).warnings == []
    assert notebook.value(results) == before


@pytest.mark.parametrize("line", ["return output * 2", "output[:, 0] = 0", "output.mul_(2)"])
def test_a_hook_that_changes_the_output_is_not_removed(notebook, line):
    hook = f"seen = []\ndef keep(module, inputs, output):\n    seen.append(output.detach())\n    {line}\n"
    [fix] = notebook.play(SETUP, f"{hook}net[0].register_forward_hook(keep)\nnet(batches[0][0]);", TRAIN).first["fixes"]
    assert (fix["edits"], fix["run"]) == ([], None) and "on line 4 of cell [3]" in fix["remark"]


def test_the_command_for_a_note_keeps_the_features(notebook):
    [fix] = notebook.play(SETUP, COLLECT + "spread = torch.cat(features).std()").first["fixes"]
    assert fix["run"] == "handle.remove()"
