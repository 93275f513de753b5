"""The adaptive model: Gaussian process members, a spread, and heads over bins.

It is four calls:

    encoder = Encoder(x, y, categories, seed)      columns to tokens, labels to bins
    ensemble = fit(Parts(), encoder.rows, seed)    a pytree; its `params` can be stored
    ensemble = read(params, encoder.rows)          the same pytree, from those
    ensemble(encoder.queries(x))                   a distribution for each query
"""
