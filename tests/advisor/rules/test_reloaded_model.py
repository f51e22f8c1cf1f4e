import pytest

BUILD = "def build(layers): return nn.Sequential(*[nn.Linear(2048, 2048, device='cuda') for _ in range(layers)])"
SAVED = """
    disk = tempfile.TemporaryFile()
    torch.save(build({layers}).state_dict(), disk)
    net = build({layers})
"""


def test_all_that_holds_the_old_model_is_named_and_released(small_device):
    made_from_it = "opt = torch.optim.SGD(net.parameters(), 0.1)\nschedule = torch.optim.lr_scheduler.StepLR(opt, 1)"
    played = small_device.run_out("reloaded-model", BUILD, "net = build(36)", made_from_it, "net = build(37)  # <-")
    assert {played.first["holder"], *played.first["other_holders"]} == {"net", "opt", "schedule"}
    small_device.get_through(played, "len(net) == 37")


def test_each_fold_lets_go_of_the_model_before_it(small_device):
    folds = """
        for fold in range(3):
            net = build(36)  # <-
            opt = torch.optim.SGD(net.parameters(), 0.1)
    """
    small_device.get_through(small_device.run_out("reloaded-model", BUILD, folds), "fold == 2")


def test_a_new_model_that_would_not_fit_alone_is_not_blamed_on_the_old(small_device):
    moved = "net = nn.Sequential(*[nn.utils.skip_init(nn.Linear, 4096, 4096) for _ in range(18)]).cuda()"
    small_device.run_out("oversized-model", BUILD, "net = build(16)", moved)


def test_a_checkpoint_that_does_not_fit_goes_to_ram(small_device):
    load = "disk.seek(0)\nnet.load_state_dict(torch.load(disk))  # <-"
    played = small_device.run_out("reloaded-model", BUILD, SAVED.format(layers=33), load)
    assert 'map_location="cpu"' in small_device.get_through(played, "disk.tell() > 0")


@pytest.mark.parametrize(("rows", "rule"), [(3_200, "reloaded-model"), (20_000, "oversized-batch")])
def test_a_checkpoint_on_the_device_is_the_cause_only_if_the_step_fits_without_it(small_device, rows, rule):
    load = "disk.seek(0)\nstate = torch.load(disk)\nnet.load_state_dict(state);"
    step = f"net(torch.ones({rows}, 2048, device='cuda')).mean().backward()"
    played = small_device.run_out(rule, BUILD, SAVED.format(layers=16), load, step)
    if rule == "reloaded-model":
        small_device.get_through(played, "net[0].weight.grad is not None")


def test_two_copies_that_fitted_are_a_note_and_one_copy_is_nothing(small_device):
    played = small_device.play(BUILD, "net = build(8)", "%%gpumem\nnet = build(8)  # <-")
    assert (played.first["rule"], played.first["severity"], played.first["holder"]) == ("reloaded-model", "note", "net")
    small_device.follow(played.first["fixes"][0], played.cells)
    assert small_device.play(played.first["fixes"][0]["edits"][0]["source"]).report["findings"] == []
    assert small_device.play("net = net.half()").report["findings"] == []


def test_an_old_model_that_was_once_displayed_is_released_from_there_too(small_device):
    played = small_device.run_out("reloaded-model", BUILD, "net = build(36)\nnet", "net = build(37)  # <-")
    small_device.get_through(played, "len(net) == 37")


def test_another_model_of_the_same_class_is_no_old_copy(small_device):
    student = "student = nn.Sequential(*[nn.utils.skip_init(nn.Linear, 2048, 2048) for _ in range(30)]).cuda()"
    played = small_device.run_out("oversized-model", BUILD, "teacher = build(40)", student)
    small_device.get_through(played, "teacher[0].weight.is_cuda and student[-1].weight.is_cuda")
