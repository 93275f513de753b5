"""What `ppd-icl predict --noadaptive --grid=100` does, as a scikit-learn script."""

import sys

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.preprocessing import StandardScaler


def main(data: str, target: str, output: str) -> None:
    X = pd.read_csv(data)
    y, scaler = X.pop(target), StandardScaler().fit(X)
    kernel = 1.0 * RBF(np.ones(X.shape[1])) + WhiteKernel()
    # As many starts as ppd-icl takes.
    model = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=3, random_state=0
    )
    model.fit(scaler.transform(X), y)
    axes = [np.linspace(X[name].min(), X[name].max(), 100) for name in X]
    grid = pd.MultiIndex.from_product(axes, names=list(X)).to_frame(index=False)
    mean, sd = model.predict(scaler.transform(grid), return_std=True)
    quantiles = {f"q{p}": norm.ppf(p, mean, sd) for p in (0.05, 0.5, 0.95)}
    grid.assign(mean=mean, sd=sd, **quantiles).to_csv(output, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
