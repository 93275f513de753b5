"""The scikit-learn faces: tables and options in, distributions and files out."""
