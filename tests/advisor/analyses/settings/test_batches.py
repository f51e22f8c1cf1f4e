"""The ways in which notebooks make batches, and the numbers that must change with their size or must not."""

import pytest

from jupyter_gpumem.advisor.analyses.settings.sharing import shared_training
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.settings import lower_setting
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite

ALL_ROWS = {
    "another loader": """
        other = DataLoader(X, batch_size=64)
        loader = DataLoader(X, batch_size=<<64|16>>)
        ---
        for i, x in enumerate(loader):
            model(x).sum().backward()
    """,
    "a loader of what another gave": """
        features = torch.cat([x * 2 for x in DataLoader(X, 64)])
        for x in DataLoader(features, <<64|16>>):
            model(x).sum().backward()
    """,
    "a function that makes loaders": """
        def loaders(train, test):
            return DataLoader(X, train), DataLoader(X, test)
        def epoch(loader):
            for x in loader:
                model(x).sum().backward()
        first, second = loaders(<<64|16>>, 64)
        ---
        epoch(first)
    """,
    "a default that two calls share": """
        def make(rows, size=<<64|16>>):
            return DataLoader(rows, size)
        train, test = make(X), make(X)
        for x in train:
            model(x).sum().backward()
    """,
    "a default of one call": """
        def fit(rows, size=64):
            for x in DataLoader(rows, size):
                model(x).sum().backward()
        ---
        fit(X<<|, size=16>>)
    """,
    "a dict of loaders": """
        loaders = {phase: DataLoader(X, batch_size=<<64|16>>) for phase in ["train", "val"]}
        for phase in ["train"]:
            for x in loaders[phase]:
                model(x).sum().backward()
    """,
    "spread keywords": """
        params = {"batch_size": <<64|16>>, "shuffle": True}
        others = {"batch_size": 64}
        for x in DataLoader(X, **params):
            model(x).sum().backward()
    """,
    "keywords from a file": """
        for x in DataLoader(X, **<<|{**>>json.loads('{"batch_size": 64}')<<|, "batch_size": 16}>>):
            model(x).sum().backward()
    """,
    "keywords passed on": """
        def make(**options):
            return DataLoader(X, **options)
        for x in make(batch_size=<<64|16>>):
            model(x).sum().backward()
    """,
    "a partial": """
        make = functools.partial(DataLoader, batch_size=<<64|16>>)
        for x in make(X):
            model(x).sum().backward()
    """,
    "a progress bar and an iterator": """
        from tqdm import tqdm
        loader = DataLoader(X, <<64|16>>)
        batches = iter(loader)
        for _ in tqdm(range(len(loader)), disable=True):
            x = next(batches)
            model(x).sum().backward()
    """,
    "a trainer of the user's": """
        class Coach:
            def __init__(self, loader):
                self.loader = loader
            def step(self, x):
                model(x).sum().backward()
            def fit(self):
                for x in self.loader:
                    self.step(x)
        Coach(DataLoader(X, <<64|16>>)).fit()
    """,
    "a wrapper that moves batches": """
        class OnDevice:
            def __init__(self, loader):
                self.loader = loader
            def __iter__(self):
                for x in self.loader:
                    yield x.to("cpu")
        train = OnDevice(DataLoader(X, <<64|16>>))
        test = OnDevice(DataLoader(X, 64))
        for x in train:
            model(x).sum().backward()
    """,
    "a batch sampler": """
        sampler = BatchSampler(SequentialSampler(X), <<64|16>>, False)
        for x in DataLoader(X, batch_sampler=sampler):
            model(x).sum().backward()
    """,
    "a sampler of the user's": """
        class Buckets:
            def __init__(self, size):
                self.size = size
            def __iter__(self):
                for start in range(0, 200, self.size):
                    yield list(range(200))[start : start + self.size]
        for x in DataLoader(X, batch_sampler=Buckets(<<64|16>>)):
            model(x).sum().backward()
    """,
    "two loaders side by side": """
        for a, b in zip(DataLoader(X, <<64|16>>), DataLoader(X, <<64|16>>)):
            (model(a) * b).sum().backward()
    """,
    "a short data set": """
        for x in DataLoader(X, <<1000|16>>):
            model(x).sum().backward()
    """,
    "a short slice": """
        for i in range(0, len(X), <<1000|16>>):
            model(X[i : i + <<1000|16>>]).sum().backward()
    """,
    "pieces of a batch": """
        for x in DataLoader(X, 128):
            for piece in x.split(<<64|16>>):
                model(piece).sum().backward()
    """,
    "counted slices": """
        out = torch.zeros(200, 1)
        for i in range(math.ceil(len(X) / <<64|16>>)):
            out[i * <<64|16>> : (i + 1) * <<64|16>>] = model(X[i * <<64|16>> : (i + 1) * <<64|16>>, :64]).detach()
    """,
    "as many samples as the batch": """
        samples, size = 200, <<200|16>>
        for i in range((samples + size - 1) // size):
            model(X[i * size : (i + 1) * size])
    """,
    "shapes that only look alike": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(4, 64)
            def forward(self, x):
                mask, offset, state = torch.ones(64, 64), torch.zeros(64), torch.zeros(len(x), 64, 2)
                return (self.head(x) + offset) @ mask + state.sum(2)
        model = Net()
        for x in DataLoader(X, <<64|16>>):
            model(x + torch.zeros(3, 64, 64).sum()).sum().backward()
    """,
    "a while loop": """
        at = 0
        while at < len(X):
            model(X[at : at + <<64|16>>])
            at += <<64|16>>
    """,
    "a comprehension": "out = torch.cat([model(X[i : i + <<64|16>>]) for i in range(0, len(X), <<64|16>>)])",
    "a generator": """
        def batches(n):
            order = list(range(200))
            for i in range(0, 200, n):
                yield X[torch.tensor(order[i : min(i + n, 200)])]
        for x in batches(<<64|16>>):
            model(x).sum().backward()
    """,
    "a generator that gathers": """
        def batches(batch_size):
            rows = []
            for row in X:
                rows.append(row)
                if len(rows) == batch_size:
                    yield torch.stack(rows)
                    rows = []
            yield torch.stack(rows)
        for x in batches(<<64|16>>):
            model(x).sum().backward()
    """,
    "a generator that counts": """
        def batches(n):
            rows = []
            for row in X:
                rows.append(row)
                if len(rows) >= n:
                    yield torch.stack(rows)
                    rows = []
            yield torch.stack(rows)
        for x in batches(<<64|16>>):
            model(x)
    """,
    "a generator that takes some": """
        from itertools import islice
        def chunks(rows, n):
            rows = iter(rows)
            while chunk := list(islice(rows, n)):
                yield chunk
        for chunk in chunks(X, <<64|16>>):
            model(torch.stack(chunk))
    """,
    "slices that were made before": """
        def cut(rows, n):
            return [rows[i : i + n] for i in range(0, len(rows), n)]
        parts, others = cut(X, <<64|16>>), cut(X, 64)
        ---
        for part in parts:
            model(part)
    """,
    "starts and ends": """
        n = <<64|16>>
        for start, end in zip(range(0, 200, n), range(n, 200 + n, n)):
            model(X[start:end])
    """,
    "a pointer": """
        class Feeder:
            def __init__(self, n):
                self.n, self.at = n, 0
            def next_batch(self):
                start = self.at
                self.at += self.n
                return X[start : self.at]
        feeder = Feeder(<<64|16>>)
        while feeder.at < 200:
            model(feeder.next_batch()).sum().backward()
    """,
    "options that are added to": """
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--batch-size", type=int, default=<<64|16>>)
            parser.add_argument("--test-batch-size", type=int, default=64)
            args = parser.parse_args([])
            train, test = {"batch_size": args.batch_size}, {"batch_size": args.test_batch_size}
            if len(X):
                more = {"num_workers": 0, "shuffle": True}
                train.update(more)
                test.update(more)
            first, second = DataLoader(X, **train), DataLoader(X, **test)
            for x in first:
                model(x).sum().backward()
        if __name__ == "__main__":
            main()
    """,
    "a cell that ran before": """
        loader = DataLoader(X, 64)
        ---
        loader = DataLoader(X, <<64|16>>)
        ---
        from tqdm import tqdm
        bar = tqdm(enumerate(loader), total=len(loader), disable=True)
        for i, x in bar:
            model({"x": x}["x"]).sum().backward()
    """,
    "a sequence": """
        class Batches:
            def __init__(self, n):
                self.n = n
            def __len__(self):
                return math.ceil(200 / self.n)
            def __getitem__(self, i):
                return X[i * self.n : (i + 1) * self.n]
        train, test = Batches(<<64|16>>), Batches(64)
        for i in range(len(train)):
            model(train[i]).sum().backward()
    """,
    "a running count": """
        seen = total = 0
        for x in DataLoader(X, <<64|16>>):
            total += model(x).sum().item() * <<64|16>>
            seen += <<64|16>>
    """,
}


@pytest.mark.parametrize("name", ALL_ROWS)
def test_smaller_batches_have_all_the_rows(styles, name):
    assert sum(styles.check(ALL_ROWS[name])) == 200


OTHERS = {
    "random rows": """
        def get_batch():
            starts = torch.randint(100, (<<64|16>>,))
            return torch.stack([X[i : i + 64].mean(0) for i in starts])
        for step in range(2):
            model(get_batch()).sum().backward()
    """,
    "an endless loader": """
        def cycle(loader):
            while True:
                for x in loader:
                    yield x
        class Coach:
            def __init__(self, *, rows=8, side=8):
                self.batches = cycle(DataLoader(X, batch_size=rows))
            def train(self):
                for _ in range(2):
                    model(next(self.batches)).sum().backward()
        Coach(side=64, rows=<<64|16>>).train()
    """,
    "two phases": """
        sizes = {"train": <<64|16>>, "val": 8}
        loaders = {it: DataLoader(X, batch_size=sizes[it]) for it in ["train", "val"]}
        for phase in ["train", "val"]:
            for x in loaders[phase]:
                with torch.set_grad_enabled(phase == "train"):
                    loss = model(x).sum()
                    if phase == "train":
                        loss.backward()
    """,
    "a buffer that samples": """
        class Memory:
            def sample(self, n):
                return X[np.random.choice(200, n)]
        class Agent:
            def __init__(self, config):
                self.config, self.memory = config, Memory()
            def learn(self):
                model(self.memory.sample(self.config["n"])).sum().backward()
        agent = Agent({"width": 64, "n": <<64|16>>})
        for step in range(2):
            agent.learn()
    """,
    "a replay buffer": """
        memory = list(X)
        def learn():
            model(torch.stack(random.sample(memory, <<64|16>>))).sum().backward()
        for step in range(2):
            learn()
    """,
    "noise and labels": """
        real, fixed = torch.ones(<<64|16>>, 1), torch.randn(64, 4)
        for step in range(2):
            rows = X[np.random.randint(0, 200, <<64|16>>)] + torch.randn(<<64|16>>, 4)
            nn.functional.mse_loss(model(rows), real).backward()
            if step == 5:
                print(torch.randn(64, 4))
    """,
    "a view in the model": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(4, 64)
            def forward(self, x):
                return self.head(x.view(<<64|16>>, -1)).view(-1, 64)
        model = Net()
        for x in DataLoader(X, <<64|16>>, drop_last=True):
            model(x).sum().backward()
    """,
    "a batch that is made once": "batch_size = <<64|16>>\nmodel(torch.randn(batch_size, 4)).sum().backward()",
    "an evaluation that shares the training's number": """
        N = <<64|16>>
        train, test = DataLoader(X, N), DataLoader(X, N)
        for x in train:
            model(x).sum().backward()
        for x in test:
            model(x)
    """,
    "an evaluation that fails by itself": """
        N = 16
        train, test = DataLoader(X, N), DataLoader(X, <<N * 4|16>>)
        def run(loader, trains):
            for x in loader:
                loss = model(x).sum()
                if trains:
                    loss.backward()
        run(train, True)
        run(test, False)
    """,
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_belongs_to_the_batch_goes_down_and_nothing_else(styles, name):
    styles.check(OTHERS[name])


@pytest.mark.parametrize(
    "style",
    [
        "digits = DataLoader(X, batch_size=200)\nmodel(X)",
        "batch_size = 200\nmodel(X)",
        "rows = torch.ones(64, 4)\nfor epoch in range(64):\n    model(rows).sum().backward()",
        "for side in range(64, 1000, 64):\n    model(X[:side])",
        "for i in range(0, 100, 8):\n    model(X[i : i + 64])",
        "for x in DataLoader(X, 8):\n    model(x).sum().backward()\n    model(X)",
        "model(torch.cat([x for x in DataLoader(X, 100)]))",
    ],
)
def test_an_equal_number_alone_is_no_setting(styles, style):
    batch = styles.batch(styles.run_out(style))
    assert batch.setting is None and batch.size == batch.shape[0]


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        ("for i in range(3):\n    model(X[i * 64 : (i + 1) * 64])", "leave data out"),
        ("model(next(iter(DataLoader(X, len(X)))))", "all the data"),
        ("for x in DataLoader(X, 100):\n    right = 0\n    right += model(x).sum().item() * 100", "may or may not"),
        ("n = 64\nfor x in DataLoader(X, 64):\n    model(x + torch.randn(n, 4)).sum().backward()", "may or may not"),
    ],
)
def test_an_edit_that_could_change_the_meaning_is_refused(styles, style, reason):
    evidence = styles.run_out(style)
    with pytest.raises(CannotRewrite, match=reason):
        lower_setting(Draft(evidence), styles.batch(evidence).setting, 16)


@pytest.mark.parametrize(
    ("size", "line", "is_shared"),
    [("N * 4", "half = N // 2", False), ("N", "pass", False), ("N", "seen = N * len(out)", True)],
)
def test_training_goes_down_with_an_evaluation_only_if_that_reads_the_number_again(styles, size, line, is_shared):
    evidence = styles.run_out(f"""
        N = 64
        for x in DataLoader(X[:8], N):
            model(x).sum().backward()
        ---
        for x in DataLoader(X, {size}):
            out = model(x)
            {line}
    """)
    setting, draft = styles.batch(evidence).setting, Draft(evidence)
    lower_setting(draft, setting, 16)
    assert draft.edits("Lower it").edits[0].source.startswith("N = 16") == is_shared
    assert (shared_training(evidence, setting) is not None) == is_shared
