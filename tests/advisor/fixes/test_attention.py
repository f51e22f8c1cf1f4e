import pytest

from tests.support.on_cpu import Comparison

CALL = """
    mixer = Mixer().to(device)
    x = torch.randn(1, 2 * WIDTH, 64).to(device)
    allowed = torch.arange(2 * WIDTH, device=device).view(1, 1, 1, -1) % 3 != 1
"""
RUN = "out = mixer(x, allowed)\nout.pow(2).sum().backward()"
RESULTS = "out, [weight.grad for weight in mixer.parameters() if weight.grad is not None]"
SCORES = "q @ k.transpose(-2, -1)"


def attention(notebook, *lines):
    body = "\n".join(" " * 16 + line for line in lines)
    mixer = f"""
        class Mixer(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv, self.drop = nn.Linear(64, 192), nn.Dropout(0.5)
                self.temperature = nn.Parameter(torch.rand(4, 1, 1))
            def forward(self, x, allowed):
                q, k, v = self.qkv(x).view(len(x), -1, 3, 4, 16).permute(2, 0, 3, 1, 4)
{body}
    """
    return Comparison(notebook, "oversized-batch", [mixer, CALL, RUN], RESULTS)


SAME = {
    "a scale": [f"return ({SCORES} / math.sqrt(q.size(-1))).softmax(-1) @ v"],
    "a learned scale": [f"scores = ({SCORES}) * self.temperature", "return torch.matmul(F.softmax(scores, dim=3), v)"],
    "a mask": [f"scores = ({SCORES}).masked_fill(~allowed, float('-inf'))", "return scores.softmax(dim=-1) @ v"],
    "booleans that are added": [f"scores = {SCORES} + allowed", "return scores.softmax(dim=-1) @ v"],
    "einsum": [
        "scores = torch.einsum('bhid,bhjd->bhij', q, k) * 0.25",
        "return torch.einsum('bhij,bhjd->bhid', scores.softmax(-1), v)",
    ],
}
NOT_ATTENTION = {
    "a softmax over the queries": [f"return ({SCORES}).softmax(2) @ v"],
    "a filler that hides nothing": [f"return ({SCORES}).masked_fill(~allowed, -1e-9).softmax(-1) @ v"],
    "a mask that changes": [
        f"scores = ({SCORES}).masked_fill(~allowed, float('-inf'))",
        "allowed = ~allowed",
        "return scores.softmax(-1) @ v",
    ],
}


@pytest.mark.parametrize("name", SAME)
def test_fused_attention_gives_the_same_outputs_and_gradients(small_device, name):
    attention(small_device, *SAME[name]).says_yes("scaled_dot_product_attention")


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_the_fused_form_does_not_compute_is_left_alone(small_device, name):
    assert attention(small_device, *NOT_ATTENTION[name]).fixes == []


def test_dropout_on_the_weights_is_said_to_draw_anew(small_device):
    fix = attention(small_device, f"return self.drop(({SCORES}).softmax(-1)) @ v").fixes[0]
    assert fix["keeps_results"] is False and "another seed" in fix["reason"]  # the CPU happens to draw the same


def test_a_finite_filler_is_named_since_a_row_may_be_all_hidden(small_device):
    compared = attention(small_device, f"return ({SCORES}).masked_fill(~allowed, -1e9).softmax(-1) @ v")
    assert compared.is_same(compared.says_unknown("line 8 fills with"))


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_models_eager_attention_is_replaced_where_that_computes_the_same(small_device, family):
    model = f"""
        import transformers
        config = transformers.{family}Config(vocab_size=50, hidden_size=256, intermediate_size=64, num_hidden_layers=1,
            num_attention_heads=4, num_key_value_heads=4, head_dim=64, initializer_range=0.5, sliding_window=9000)
        lm = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)
    """
    call = "with torch.no_grad():\n    out = lm(torch.randint(50, (1, 2 * WIDTH)).to(device)).logits"
    compared = Comparison(small_device, "oversized-batch", [model, call], "out")
    if family == "Llama":
        compared.says_yes('"sdpa"')
    else:
        assert "sdpa" not in compared.played.shown  # which would leave out the cap on its scores
