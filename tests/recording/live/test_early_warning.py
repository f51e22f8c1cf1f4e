from tests.support.small_net import LEAK, limited


def test_a_leak_is_announced_while_the_cell_runs_and_one_output_is_left(notebook):
    limited(notebook)
    messages = []
    notebook.client.execute_interactive(
        LEAK.format(steps=80) + "\nprint('end')", output_hook=messages.append, timeout=120
    )
    kinds = [it["msg_type"] for it in messages if it["msg_type"] in ("display_data", "update_display_data", "stream")]
    assert kinds[0] == "display_data" and kinds[-3:] == ["stream", "update_display_data", "display_data"]
    outputs = {}
    for at, content in enumerate(it["content"] for it in messages if "display_data" in it["msg_type"]):
        outputs[content["transient"].get("display_id", at)] = content["data"]["text/plain"]
    assert ["missing-no-grad" in it for it in outputs.values() if it] == [True]
    early = next(it["content"]["data"]["text/plain"] for it in messages if it["msg_type"] == "display_data")
    assert all(fact in early for fact in ("`kept` grows by about", "is reached in about", "line 3", "no_grad"))


def test_a_warm_up_that_levels_off_is_not_announced(notebook):
    limited(notebook, guard=True)
    reply = notebook.ok("""
        from collections import deque
        recent = deque(maxlen=25)
        for step in range(70):
            recent.append(torch.ones(2**20)); time.sleep(0.02)
    """)
    assert reply.displays == []
