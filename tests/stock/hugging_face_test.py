"""Someone else's code runs our weights. Only these tests need PyTorch."""

import re

import jax
import numpy as np
import pytest
from support import ROOT

import ppd_icl
from ppd_icl import GP, bins, stock
from ppd_icl.stock import compiled as folder

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def mean_tv(command, torch, transformers):
    """Compiles, and measures `LlamaForCausalLM` against the bins that are expected."""

    def measure(flags, d, n, expected, queries, **how):
        assert command(f"compile --rows={n} --output=m {flags}")[0] == 0
        model = transformers.LlamaForCausalLM.from_pretrained("m", **how)
        assert model.dtype == torch.float32
        compiled, gaps = stock.load("m"), []
        sample = jax.jit(ppd_icl.TaskDistribution(d=d).sample, static_argnums=(1, 2))
        for seed in range(100, 116):
            task = sample(jax.random.key(seed), n, queries)
            inputs = compiled.inputs(task.context.x, task.context.y, task.queries)
            with torch.no_grad():
                out = model(**{k: torch.from_numpy(v) for k, v in inputs.items()})
            found = out.logits[:, n + 1 :].softmax(-1).numpy().reshape(queries, -1)
            gaps.append(abs(found - expected(task, compiled.edges)).sum(1) / 2)
        module = compiled.module
        sizes = module.layers, module.width, compiled.parameters
        with open("figures.txt", "a") as figures:
            print(flags, n, how, sizes, np.mean(gaps), np.max(gaps), file=figures)
        return np.mean(gaps)

    return measure


def exact(task, edges):
    return bins.integrate(task.truth, edges).probabilities


def by(weights):
    def expected(task, edges):
        normal = ppd_icl.moments(ppd_icl.forward(weights, task.context, task.queries))
        return ppd_icl.bin_head(normal, edges).probabilities

    return expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_llama_for_causal_lm_gives_the_exact_gp(mean_tv, attention):
    found = mean_tv("--d=4", 4, 64, exact, 32, attn_implementation=attention)
    assert np.log(found) <= -5


def test_llama_for_causal_lm_runs_a_sequence_for_each_query(mean_tv):
    weights = ppd_icl.richardson(GP(np.full(4, 0.8)), 32)
    flags = "--d=4 --construction=richardson --depth=32"
    assert mean_tv(flags, 4, 64, by(weights), 4) < 1e-3


@pytest.mark.long
def test_llama_for_causal_lm_on_hundreds_of_rows(mean_tv):
    assert np.log(mean_tv("--d=8", 8, 128, exact, 32)) <= -5
    weights = ppd_icl.richardson(GP(np.full(8, 0.8)), 32)
    flags = "--d=8 --construction=richardson --depth=32"
    assert mean_tv(flags, 8, 512, by(weights), 4) < 1e-3
    weights = ppd_icl.load_model(name := "rbf-d16-L32-n512").weights
    assert mean_tv(f"--checkpoint={name}", 16, 512, by(weights), 4) < 1e-3


def test_our_block_is_theirs_with_positions_and_a_causal_mask(torch, transformers):
    module, rng = stock.Llama(3, 24, 2, 8, 20, 7), np.random.default_rng(0)
    params = {
        k: rng.normal(0, 0.3, v).astype("float32") for k, v in module.shapes.items()
    }
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**folder.config(module))
    )
    theirs.load_state_dict(
        {k: torch.tensor(v) for k, v in folder.tensors(params).items()}
    )
    z, causal = rng.normal(size=(9, 24)).astype("float32"), np.tri(9, dtype=bool)
    found = module.apply({"params": params}, z, causal, np.arange(9), method="sequence")
    expected = theirs(inputs_embeds=torch.tensor(z[None])).logits[0].detach()
    np.testing.assert_allclose(found[0], expected, atol=2e-6)


@pytest.mark.usefixtures("torch", "transformers")
def test_the_examples_in_the_manual_and_on_the_card(command, monkeypatch):
    assert command("compile --output=gp-llama")[0] == 0
    released = ROOT.glob("tests/stored/manual-*/stock.md")
    for page in (*released, ROOT / "docs/stock.md"):
        names = {}
        for code in re.findall(r"```py\n(.*?)```", page.read_text(), re.S):
            exec(code, names)
        np.testing.assert_allclose(names["again"], names["probabilities"], atol=1e-6)
        assert names["probabilities"].shape == (3, 256)
    monkeypatch.chdir("gp-llama")
    [check] = re.findall(r"```py\n(.*?)```", stock.load(".").card, re.S)
    exec(check, names)
