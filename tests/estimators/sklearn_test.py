import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from ppd_icl import AdaptiveClassifier, AdaptiveRegressor, PPDClassifier, PPDRegressor


# The checks fit random labels, which rightly draws warnings.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")
@parametrize_with_checks([PPDRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")
@parametrize_with_checks([PPDClassifier()])
def test_classifier_checks(estimator, check):
    check(estimator)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")
@parametrize_with_checks([AdaptiveRegressor(), AdaptiveClassifier()])
def test_adaptive_checks(estimator, check):
    check(estimator)
