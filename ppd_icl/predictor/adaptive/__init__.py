"""The model for any table: Gaussian process members, a spread, and heads over bins.

It is four calls:

    encoder = Encoder(x, y, categories, seed)    columns to tokens, labels to bins
    model = fit(Parts(), encoder.rows, seed)      a pytree; its `params` can be stored
    model = read(model.params, encoder.rows)     the same model, from those
    model(encoder.queries(x))                    a distribution for each query
"""
