"""`train` and `evaluate` on priors with no closed form."""

import jax
import numpy as np
import pytest
from scipy import stats

import ppd_icl
from ppd_icl import InputError, configure
from ppd_icl.evaluation import scores

SMALL = {"d": 1, "bins": 16, "n_min": 16, "n_max": 16}


def values(model, **options):
    return ppd_icl.evaluate(model, [16], **options).set_index("metric").value


def test_labels_have_the_priors_law_and_only_the_context_is_censored():
    tasks = ppd_icl.TaskDistribution(d=1, amplitude=2.0, noise=1.0, detection_limit=0.0)
    batch = jax.device_get(scores.draw(tasks, 16, 1024, 2))
    y, sides = batch.context.y[:, :16], batch.context.extra["censored"][:, :16]
    np.testing.assert_array_equal(sides == -1, y == 0)
    np.testing.assert_allclose([np.mean(y**2), batch.targets.var()], [2.5, 5], rtol=0.1)
    # The queries share the rows' f.
    nearest = abs(batch.context.x[:, :16, 0] - batch.queries[:, :1, 0]).argmin(1)
    pairs = y[np.arange(1024), nearest], batch.targets[:, 0].clip(0)
    assert np.corrcoef(pairs)[0, 1] > 0.6


def test_an_empty_bin_is_a_valid_answer_and_a_nan_is_not():
    edges, half = np.arange(4, dtype=np.float32), np.log(0.5)
    answers = np.float32([[[half, half, -np.inf], [np.nan] * 3, [-np.inf] * 3]] * 2)
    truth = ppd_icl.Normal(np.full((2, 3), 1.01), np.full((2, 3), 0.02))
    batch = ppd_icl.Task(None, None, np.full((2, 3), 0.5), truth)
    found = scores.summarize(answers, edges, batch).set_index("metric").value
    # The truth has 10⁻¹² in the empty bin.
    p = stats.norm.cdf(np.array([-0.01, 0.01]) / 0.02**0.5)
    expected = {"invalid": 2 / 3, "log_score": np.log(2), "kl": p @ np.log(2 * p)}
    assert found[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_untrained_propagation_is_calibrated_on_counts():
    config = configure(
        **SMALL,
        likelihood="poisson",
        construction="expectation_propagation",
        parameterization="fixed",
    )
    found = values(ppd_icl.untrained(config), contexts=128, queries=8)
    assert "binned_tv" not in found and found.invalid == 0
    np.testing.assert_allclose(
        [found.coverage_50, found.coverage_90], [0.5, 0.9], atol=0.04
    )


@pytest.mark.long
@pytest.mark.slow
def test_a_pfn_learns_two_classes_and_is_scored_against_the_oracle(tmp_path):
    prior = SMALL | {"likelihood": "bernoulli", "amplitude": 4.0}
    config = configure(
        **prior, construction="pfn", depth=2, width=16, steps=600, learning_rate=5e-3
    )
    ppd_icl.train(config, tmp_path)
    explicit = configure(
        **prior, construction="expectation_propagation", parameterization="fixed"
    )
    models = (
        ppd_icl.untrained(config),
        ppd_icl.load_model(tmp_path),
        ppd_icl.untrained(explicit),
    )
    before, after, written = (values(m, contexts=8, oracle=500) for m in models)
    assert written.binned_tv < 0.02 < after.binned_tv < 0.7 * before.binned_tv
    assert 0 < written.oracle_tv < 0.01


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"likelihood": "poisson"}, "assumes normal noise"),
        (
            {"detection_limit": 0.0, "construction": "pfn", "loss": "exact_bins"},
            "no closed form",
        ),
        ({"likelihood": "poisson", "detection_limit": 1.0}, "under normal noise"),
        ({"likelihood": "poisson", "prior": "mixture"}, "mixture prior needs normal"),
        ({"likelihood": lambda y, f: y * f}, "can draw labels"),
        ({"construction": "expectation_propagation"}, "no reliable gradients"),
    ],
)
def test_what_needs_a_closed_form_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        configure(**settings)
