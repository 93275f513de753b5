"""The model of a table, which every estimator wraps and every command runs.

    model = Model.fit(spec, table)    hyperparameters, and members that read the rows
    model.predict(x)                  a `Predictive`, in the table's own units

`model.py` has what all models share, and `runner.py` takes queries through them.
`plain/` and `adaptive/` each say what their members are, and what follows them.
"""
