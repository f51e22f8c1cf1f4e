"""The notebook computes the same, and frees the same objects at the same moment."""

from tests.support.models import SETUP

TRAIN = """
kept = []
for x, y in batches:
    loss = F.cross_entropy(net(x), y); opt.zero_grad(); loss.backward(); opt.step()
    kept.append(net(x))
print(loss.item().hex(), torch.rand(1).item().hex())
"""


def test_training_gives_the_same_bits(notebook):
    notebook.play(SETUP)
    watched = notebook.ok("%%gpumem" + TRAIN).stdout
    notebook.restart(extension=False)
    notebook.ok(SETUP)
    assert notebook.ok(TRAIN).stdout == watched != ""


def test_no_code_of_the_users_objects_runs(notebook):
    notebook.ok("""
        import numpy, torch
        touched = []
        def spy(name):
            def method(*args, **kwargs):
                touched.append(name)
                raise AttributeError(name)
            return method
        NAMES = "__getattribute__ __len__ __iter__ __repr__ __sizeof__ __bool__ __getitem__ items values".split()
        def touchy(base, *args):
            cls = type("Touchy", (base,), {"__dict__": property(spy("dict"))})
            made = cls(*args)
            for name in NAMES:
                setattr(cls, name, spy(name))
            return made
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                touched.append(func.__name__)
                return super().__torch_function__(func, types, args, kwargs or {})
        big = torch.ones(2**23)
        odd = [touchy(object), touchy(list, [big]), touchy(dict, {"a": big}), touchy(numpy.ndarray, 9)]
        odd.append(big.as_subclass(Watched))
        stream = (i for i in range(3))
        touched.clear()
    """)
    assert "32.0 MiB" in notebook.ok("%gpumem").shown
    assert notebook.value("[touched, next(stream)]") == [[], 0]
    assert notebook.report()["problems"] == []


def test_nothing_is_kept_alive(notebook):
    notebook.play(SETUP, "import gc, weakref\ngc.disable()")
    try:
        notebook.ok("""
            %%gpumem
            def grow():
                alive = 0
                for i in range(1, 5):
                    block = net(torch.ones(i * 2**12, 8)); time.sleep(0.1)
                    reference = weakref.ref(block); del block
                    alive += reference() is not None
                return alive
            alive = grow()
            outs = [net(x) for x, _ in batches]
            references = [weakref.ref(it) for it in (outs[0], net, net[0].weight)]
        """)
        notebook.ok("del outs, net, opt; gone = [it() is None for it in references]")
    finally:
        notebook.ok("gc.enable()")
    assert notebook.value("[alive, gone]") == [0, [True] * 3]


def test_a_checkpointed_forward_is_not_run_again(notebook):
    notebook.play(
        SETUP,
        """
        from torch.utils.checkpoint import checkpoint
        calls = []
        def block(x):
            calls.append(1)
            return net(x)
        outs = [checkpoint(block, torch.ones(4096, 8), use_reentrant=False) for _ in range(5)]
        """,
        "%gpumem",
    )
    assert notebook.value("len(calls)") == 5


def test_odd_tensors_and_deep_structures_are_scanned(notebook):
    played = notebook.play("""
        %%gpumem
        import torch
        odd = [torch.empty(2**30, device="meta"), torch.eye(1024).to_sparse(), torch.empty(0), torch.nn.LazyLinear(4)]
        z = torch.ones(1, requires_grad=True)
        for _ in range(5000):
            z = z * 1.0001
        nested = [torch.ones(2**21)]
        for _ in range(5000):
            nested = [nested]
    """)
    assert played.report["graph"]["nodes"] == 5001
    assert played.report["holders"][0]["path"] == "nested"
