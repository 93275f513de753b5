"""The scikit-learn faces: they check arguments and frames, and wrap a `TableModel`."""
