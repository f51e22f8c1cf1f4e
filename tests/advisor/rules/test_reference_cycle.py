from tests.advisor.common import SETUP, only_finding, run_fix

ENGINE = """
gc.disable()  # so that no collection happens to come in between
class Engine:
    def __init__(self):
        self.net = nn.Linear(1024, 1024)
        self.handlers = [self.update]  # <-
    def update(self):
        return self.net.bias.sum().item()
"""
FOLDS = """
marks = []
for fold in range(5):
    engine = Engine()
    marks.append(engine.update())
"""
COLLECTED = "for fold in range(16):\n    engine = Engine()\n    time.sleep(0)\ngc.collect()"


def test_dead_objects_that_keep_their_own_method_are_collected_in_the_loop(notebook):
    played = notebook.play(SETUP, ENGINE, FOLDS)
    finding = only_finding(played, "reference-cycle", "Engine")
    assert finding["message"].startswith("4 `Engine` objects") and "`.handlers`" in finding["why"]
    assert notebook.value("sum(type(it) is Engine for it in gc.get_objects())") == 5  # the search has freed none
    run_fix(notebook, finding)
    assert "Engine()\n    gc.collect()" in notebook.check_fix(played, "reference-cycle", "Engine", "marks")


def test_objects_that_a_library_keeps_are_unexplained_and_no_cycle(notebook):
    played = notebook.play(SETUP, ENGINE, "import json\njson.kept = [Engine() for _ in range(5)]")
    assert played.report["findings"] == [] and played.report["unexplained_change"]["ram"] > 16 * 2**20
    assert "they do not explain" in notebook.ok("%%gpumem\njson.more = torch.ones(2**23)").shown
    notebook.ok("del json.kept, json.more")


def test_a_closure_that_calls_itself(notebook):
    cell = """
        gc.disable()
        def depth(k):
            table = np.ones(2**19)
            def walk(n):
                return table[n] if n == 0 else walk(n - 1)
            return walk(k)
        found = []
        for k in range(5):
            found.append(depth(k))  # <-
    """
    notebook.check_fix(notebook.play(SETUP, cell), "reference-cycle", "walk()", "found")


def test_a_gradient_that_has_a_graph(notebook):
    cell = """
        import warnings; warnings.simplefilter("ignore")
        def penalty(x):
            mixed = (x @ torch.ones(8, 512)).requires_grad_()
            net[4](mixed.tanh()).sum().backward(create_graph=True)  # <-
            net.zero_grad()
            return mixed.grad.pow(2).mean()
        for x, y in batches:
            penalty(x).backward()
            opt.step()
    """
    played = notebook.play(SETUP, cell)
    run_fix(notebook, only_finding(played, "reference-cycle", None))
    assert "mixed_grad.pow(2)" in notebook.check_fix(played, "reference-cycle", None, "net")


def test_a_function_that_keeps_its_output(notebook):
    cell = """
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                out = x.exp()
                ctx.out = out  # <-
                return out
            @staticmethod
            def backward(ctx, slope):
                return slope * ctx.out
        for x, y in batches:
            Exp.apply(net[0](x)).mean().backward()
            opt.step(); opt.zero_grad()
    """
    played = notebook.play(SETUP, cell)
    run_fix(notebook, only_finding(played, "reference-cycle", "Exp"))
    assert "ctx.out = out.detach()" in notebook.check_fix(played, "reference-cycle", "Exp", "net")


def test_the_one_object_that_a_collection_leaves_does_not_hide_the_pile_before_it(notebook):
    played = notebook.play(SETUP, ENGINE, f"{COLLECTED}\nengine.spare = torch.ones(2**21)\nengine = None")
    assert only_finding(played, "reference-cycle", "Engine")["severity"] == "warning"


def test_a_search_in_vain_through_a_librarys_data_does_not_put_off_the_next_cells(notebook):
    kept = "import json\njson.kept = torch.ones(2**25)\ntime.sleep(0)"
    played = notebook.play(SETUP, ENGINE, kept, COLLECTED)
    notebook.ok("del json.kept")
    assert only_finding(played, "reference-cycle", "Engine")["severity"] == "warning"


def test_a_gradient_that_an_optimizer_needs_is_not_taken_off(notebook):
    cell = """
        import warnings; warnings.simplefilter("ignore")
        def refine(x):
            mixed = (x @ torch.ones(8, 512)).requires_grad_()
            inner = torch.optim.SGD([mixed], 0.1)
            net[4](mixed.tanh()).sum().backward(create_graph=True)  # <-
            net.zero_grad()
            inner.step()
            return mixed.sum().item()
        sums = [refine(x) for x, _ in batches]
        gc.collect();
    """
    finding = only_finding(notebook.play(SETUP, cell), "reference-cycle", None)
    assert not finding["fixes"][0]["edits"] and "line 7 of cell [3] needs `mixed.grad`" in finding["fixes"][0]["remark"]
    run_fix(notebook, finding)


def test_the_code_to_collect_leaves_a_variable_called_gc_alone(notebook):
    played = notebook.play(SETUP, ENGINE, "collector, gc = gc, 0.41", FOLDS)
    notebook.ok(only_finding(played, "reference-cycle", "Engine")["fixes"][0]["run"])
    assert notebook.value("[gc, sum(type(one) is Engine for one in collector.get_objects())]") == [0.41, 1]
