"""A small model, and cells that each keep about 96 MiB of its graphs."""

MODEL = """import gc, os, time, torch
model = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(8)])
batches = [torch.randn(512, 256) for _ in range(24)]"""
LEAK = """scores = []
for batch in batches:
    scores.append(model(batch).mean())  # one number for each batch"""
TRAINING = """optimizer = torch.optim.SGD(model.parameters(), 0.01)
history = []
for batch in batches:
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
    history.append(model(batch).std())"""
